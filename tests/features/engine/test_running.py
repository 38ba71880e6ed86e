"""`%%run_on --on` runs a cell on an engine, and sends only what is new."""

import os
import sys
import traceback
import warnings

import numpy as np
import pytest
from engines import HOST

import kernelext
from engine.helpers import SERVER, STEP, TRAINING, ask, once, same, trained
from kernelext.features.engine import pieces
from kernelext.support.errors import UsageError


def test_a_cell_runs_in_the_engines_process_and_binds_its_names(either_nb, gpu, there, capsys):
    names, history = (
        ask(gpu, "sorted(__import__('IPython').get_ipython().user_ns)"),
        len(gpu.history),
    )
    either_nb("import os, threading; unreached = threading.Lock(); gone = 1")
    value = there("pid = os.getpid()\ny = x @ w\ndel gone\ny + 1")
    assert either_nb["pid"] == ask(gpu, "__import__('os').getpid()") != os.getpid()
    assert (either_nb["y"].tolist(), value.tolist()) == ([2, 4, 6, 8], [3, 5, 7, 9])
    assert type(value) is type(either_nb["x"]) and "gone" not in either_nb.names
    assert either_nb["run"].host == HOST and f"{HOST} · cpu:0 · " in capsys.readouterr().out
    after = ask(gpu, "sorted(__import__('IPython').get_ipython().user_ns)")
    assert [n for n in after if n[0] != "_"] == [n for n in names if n[0] != "_"]
    assert len(gpu.history) == history


@pytest.mark.torch_release
def test_training_steps_give_what_plain_ones_do_in_the_same_objects(torch_nb, there):
    torch_nb(TRAINING + 3 * STEP)
    expected = trained(torch_nb)
    torch_nb(TRAINING)
    model, losses = torch_nb["model"], torch_nb["losses"]
    before = [(p, p.data_ptr()) for p in model.embed.parameters()]
    with warnings.catch_warnings(action="error"):
        there(STEP), there(STEP)
        torch_nb(STEP)  # a plain step can follow
    same(trained(torch_nb), expected)
    assert torch_nb["model"] is model and torch_nb["losses"] is losses and model.calls == 3
    assert [(p, p.data_ptr()) for p in model.head.parameters()] == before
    assert type(model.lazy).__name__ == "Linear"
    assert torch_nb["optimizer"].param_groups[0]["lr"] == 0.1 / 8
    there("handle.remove(); model.double()")
    assert model.head.weight.grad.dtype == model.embed.weight.dtype == torch_nb["torch"].float64
    assert not model.norm._forward_hooks


@pytest.mark.torch_release
@pytest.mark.parametrize("first_here", [True, False])
def test_an_optimizers_hooks_run_once_whichever_class_was_used_first(
    torch_nb, gpu, there, first_here
):
    # `Late` inherits `step`, as AdamW does from Adam, and each process wraps it on first use.
    kind = "Rprop" if first_here else "Adamax"
    first = f"__import__('torch').optim.{kind}([__import__('torch').ones(1)]) and None"
    torch_nb(first) if first_here else ask(gpu, first)
    torch_nb(f"""
    class Late(torch.optim.{kind}): pass
    p, seen = torch.ones(2, requires_grad=True), []
    optimizer = Late([p])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: seen.append(1))
    """)
    there("p.sum().backward(); optimizer.step(); schedule.step()")
    assert torch_nb["seen"] == [1]


@pytest.mark.torch_release
def test_a_repeated_step_compiles_once_and_sends_only_what_is_new(torch_nb, moved):
    setup = """
    torch.manual_seed(0)
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(250_000))
        def forward(self, x):
            return (self.gain * x).square().sum()
    model, data = Scale(), torch.randn(250_000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    """
    step = "optimizer.zero_grad()\nmodel(data).backward()\noptimizer.step()\n"
    torch_nb(setup), torch_nb(3 * step)
    expected = torch_nb["model"].gain
    torch_nb(setup)
    runs = []
    for _ in range(3):
        moved(), torch_nb(f"%%run_on --on gpu -o run\n{step}")
        runs.append(torch_nb["run"])
    assert runs[0].compile_seconds > 0 and runs[2].compile_seconds == 0
    np.testing.assert_allclose(torch_nb["model"].gain.detach(), expected.detach(), atol=1e-5)
    last = moved()  # the gain, its gradient and its momentum are 1 MB each
    assert last["up"] < 100_000 and 3e6 < last["down"] < 3.1e6


def test_arrays_are_known_by_their_content(torch_nb, there, moved):
    torch_nb("big = torch.rand(3_000_000); view = big.numpy()")
    there("y = big[:500_000] + 1")
    assert moved()["up"] > 12e6
    there("y = big[:500_000] + 1")
    assert max(moved().values()) < 100_000
    for write in ("big.data[7] = 5", "view[7] = 6"):  # neither moves torch's version counter
        torch_nb(write)
        assert there("big[7].item()") == int(write[-1])
        assert pieces.PIECE < moved()["up"] < 1.1 * pieces.PIECE
    torch_nb("part = torch.rand(3_000_000)[5:9]")
    same(there("part * 1"), torch_nb["part"])
    assert moved()["up"] < 100_000


def test_the_store_is_bounded_and_a_cell_may_be_larger(torch_nb, gpu, there, moved, monkeypatch):
    there("x")
    most = ask(gpu, f"{SERVER}.store.most")
    monkeypatch.setattr(pieces, "MESSAGE", 1)
    try:
        ask(gpu, f"setattr({SERVER}.store, 'most', 5_000_000)")
        torch_nb("big = torch.rand(10_000_000)")
        same(there("-big"), -torch_nb["big"])
        assert ask(gpu, f"sum(map(len, {SERVER}.store.pieces.values()))") <= 5_000_000
    finally:
        ask(gpu, f"setattr({SERVER}.store, 'most', {most})")
    kernelext.clear_caches(on=gpu)
    assert ask(gpu, f"len({SERVER}.store.pieces), len({SERVER}._jobs)") == (0, 0)
    assert there("x.sum().item()") == 10


def test_two_notebooks_share_an_engine_and_see_nothing_of_each_other(torch_nb, cluster, gpu, there):
    there("secret = x + 1")
    torch_nb("del secret")
    with cluster[0].connect_client_sync() as other:
        torch_nb.names["theirs"] = other[gpu.targets]
        torch_nb("x = x * 10")
        assert torch_nb("%run_on --on theirs --eager x.sum().item()") == 100
        with pytest.raises(NameError, match="secret"):
            torch_nb("%run_on --on theirs --eager x + secret")
    assert there("x.sum().item()") == 100


@pytest.mark.torch_release
def test_views_and_aliases_stay_what_they_were(torch_nb, there):
    torch_nb("""
    a = np.arange(12.0).reshape(3, 4); t = torch.from_numpy(a); column, backwards = t.T[1], a[::-1]
    odd = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1)
    bar = torch.tensor([1j]).conj()
    p, q = torch.zeros(2_000), torch.ones(2_000)
    half, grown, pair = torch.ones(3).bfloat16(), torch.ones(2), (x, [w])
    coo, csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
    weight = torch.ones(4, requires_grad=True); pending = (weight * x).sum()
    """)
    value = there("""
    column.mul_(10); backwards[0, 0] = -1; first = t[0, 1].item()
    kept = p.clone(); p.copy_(q); q.copy_(kept)
    half += 0.5; odd += 1; bar += 1; grown.resize_(5).fill_(3); x.add_(1)
    coo.add_(torch.ones(3, 3).triu(2).to_sparse()); csr.mul_(2)
    tail, wide, flipped = x[2:], w[:1].expand(3, 4), (w * torch.arange(4.0)).T
    pair, x
    """)
    n = torch_nb.names
    assert n["a"].tolist() == [[0, 10, 2, 3], [4, 50, 6, 7], [-1, 90, 10, 11]] and n["first"] == 10
    assert (n["p"].sum(), n["q"].sum(), n["grown"].tolist()) == (2_000, 0, [3] * 5)
    assert n["half"].tolist() == [1.5] * 3 and str(n["half"].dtype) == "torch.bfloat16"
    assert n["coo"].to_dense()[0].tolist() == [1, 0, 1] and n["csr"].values().tolist() == [2] * 3
    assert n["odd"].tolist() == [1, 1] and value[0] is n["pair"] and value[1] is n["x"]
    assert (n["wide"].stride(), n["flipped"].stride()) == ((0, 1), (1, 4))
    assert n["bar"].item() == 1 - 1j
    n["tail"].zero_()
    assert n["x"].tolist() == [2, 3, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        n["pending"].backward()


def test_autograds_history_stays_where_it_was_made_and_says_so(torch_nb, there):
    torch_nb("w.requires_grad_(); h = x @ w; total = torch.zeros(())")
    there("y = (h * 2).sum(); total += y")
    for name in ("y", "total"):
        assert torch_nb[name].item() == 40 and torch_nb[name].requires_grad
        with pytest.raises(UsageError, match=f"computed on {HOST}, and its history stayed there"):
            torch_nb[name].backward()
    with pytest.raises(UsageError, match="computed in the notebook"):
        there("(h @ w).sum().backward()")
    assert torch_nb["w"].grad is None


def test_prints_and_warnings_arrive_while_the_cell_runs(torch_nb, there, tmp_path, capsys):
    torch_nb(f"import pathlib, sys, time, warnings; sign = pathlib.Path({str(tmp_path)!r}) / 'a'")
    once(lambda: "early" in sys.stdout.getvalue(), (tmp_path / "a").touch)
    with pytest.warns(FutureWarning, match="soon") as caught:
        there("""
        print("early", x.sum().item()), warnings.warn("soon", FutureWarning)
        while not sign.exists():
            time.sleep(0.01)
        print("late", file=sys.stderr)
        """)
    printed = capsys.readouterr()
    assert printed.out.count("early 10.0\n") == 1 and printed.err == "late\n"
    assert caught[0].lineno == 2


def test_the_cells_exception_is_raised_as_itself_and_changes_nothing(torch_nb, there):
    torch_nb("""
    class Diverged(ValueError):
        def __init__(self, step, loss):
            super().__init__(f"at step {step}")
            self.loss = loss
    def fail():
        try:
            1 / 0
        except ArithmeticError as error:
            raise Diverged(3, x.sum()) from error
    """)
    with pytest.raises(torch_nb["Diverged"], match="at step 3") as caught:
        there("x.add_(1); y = 1\nfail()")
    frames = traceback.extract_tb(caught.value.__traceback__)[-2:]
    assert [(f.lineno, f.line) for f in frames] == [
        (3, "fail()"),
        (9, "raise Diverged(3, x.sum()) from error"),
    ]
    assert caught.value.loss == 14 and isinstance(caught.value.__cause__, ZeroDivisionError)
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names
    with pytest.raises(OSError, match="closed") as caught:  # this one can't be pickled
        there("import threading\nx, (_ for _ in ()).throw(OSError('closed', threading.Lock()))")


def test_a_failed_cell_that_donated_there_changes_nothing_here(jax_nb, gpu):
    jax_nb("step = jax.jit(lambda v: v + 1, donate_argnums=0)")
    with pytest.raises(ZeroDivisionError) as caught:
        jax_nb("%%run_on --on gpu --eager\nx = step(x)\n1 / 0")
    (note,) = caught.value.__notes__
    assert "Nothing was changed in the notebook" in note
    assert jax_nb("%run_on --on gpu --eager x").tolist() == jax_nb["x"].tolist() == [1, 2, 3, 4]


@pytest.mark.models
def test_distilgpt2_runs_and_trains_as_it_does_here(torch_nb, there, moved):
    setup = """
    import workloads
    model, ids = workloads.distilgpt2()
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.transformer.h[-1].parameters())
    torch.manual_seed(0)
    """
    step = "loss = model.train()(ids, labels=ids).loss\nloss.backward()\noptimizer.step()"
    read = "loss, [(p, p.grad) for p in model.parameters()], optimizer.state_dict()['state']"
    torch_nb(setup), torch_nb(step)
    expected = torch_nb(read)
    torch_nb(setup), there(step)
    same(torch_nb(read), expected)
    moved(), there("logits = model.eval()(ids).logits")
    assert moved()["up"] < 1e6
    same(torch_nb["logits"], torch_nb("model(ids).logits"))
