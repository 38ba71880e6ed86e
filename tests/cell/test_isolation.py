"""Inspecting changes nothing, whether the cell finishes, fails or is interrupted."""

import contextlib
import gc
import signal

import jax
import pytest
import torch
from IPython.core.error import UsageError

from kernelext.cell import snapshot
from kernelext.support.interrupts import deferred_interrupts

pytestmark = pytest.mark.release

ENDINGS = pytest.mark.parametrize(
    "ending", ["x + 1", "raise ValueError", "signal.raise_signal(signal.SIGINT)"]
)
TRAINING = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
opt = torch.optim.Adam(model.parameters())
batch = torch.randn(16, 8)

def step():
    opt.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    opt.step()
    return loss
"""


def inspect(nb, body, ending="x + 1"):
    nb("import signal")
    expected = {"raise": ValueError, "signa": KeyboardInterrupt}.get(ending[:5])
    with pytest.raises(expected) if expected else contextlib.nullcontext():
        return nb(f"%%trace\n{body}\n{ending}")


def training_state(nb):
    model, opt = nb["model"], nb["opt"]
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors += [value for state in opt.state.values() for value in state.values()]
    return [t.numpy().tobytes() for t in [*tensors, torch.get_rng_state()]]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_training_step_is_bit_for_bit_unaffected(torch_nb, steps_before):
    torch_nb(TRAINING + "step()\n" * (steps_before + 2))
    expected = training_state(torch_nb)
    torch_nb(TRAINING + "step()\n" * steps_before)
    trace = torch_nb("%%kernels -t cpu\nstep()")
    torch_nb("step(); step()")
    assert training_state(torch_nb) == expected
    assert "model[0].weight" in trace.inputs
    assert any(kernel.backward for kernel in trace.kernels)
    assert "sqrt" in trace.kernels[-1].ops or any("sqrt" in k.ops for k in trace.kernels)  # Adam's
    assert {kernel.lines for kernel in trace.kernels} == {(2,)}


@ENDINGS
def test_names_containers_and_random_state(either_nb, ending):
    either_nb("""
        import collections, functools, random
        class Counter:
            total = 0
        counter, log, table, seen = Counter(), [1], collections.OrderedDict(a=1, b=2), {1}
        host, rng, items, calls = np.zeros(2), np.random.default_rng(0), iter([1, 2]), 0

        def make():
            kept = []
            return kept.append, kept.copy
        keep, kept = make()

        @functools.cache
        def doubled():
            return x * 2

        def helper():
            global calls, born
            calls += 1
            born = x + 1

        def draws():
            return random.getstate(), np.random.get_state()[1].tolist(), rng.bit_generator.state
        before = draws()
    """)
    names = dict(either_nb.names)
    body = """
log.append(x * 2); table.move_to_end('a'); table['c'] = x + 1; seen.add(2); keep(x + 1)
Counter.total += 1; counter.last = doubled(); host[0] = 5; next(items); helper(); del w
random.random(); np.random.rand(); rng.random(); fresh = x + 1"""
    inspect(either_nb, body, ending)
    changed = {n for n in {*names, *either_nb.names} if names.get(n) is not either_nb.names.get(n)}
    assert {name for name in changed if not name.startswith("_")} == {"signal"}
    assert not [name for name in changed if name.startswith("__") and len(name) > 3]
    state = either_nb(
        "log, [*table], seen, kept(), Counter.total, vars(counter), [*host], [*items]"
    )
    assert state == ([1], ["a", "b"], {1}, [], 0, {}, [0, 0], [1, 2])
    assert either_nb("draws() == before and doubled().tolist() == [2, 4, 6, 8]")


def test_a_generator_is_not_used_up(either_nb):
    either_nb("batches = (x * n for n in (1, 2))")
    with pytest.raises(UsageError, match="would use up items of `batches`"):
        either_nb("%%trace\nnext(batches) + x")
    assert len(list(either_nb["batches"])) == 2


@ENDINGS
def test_tensors(torch_nb, ending):
    torch_nb("""
        zeros, base, grown, swapped = torch.zeros(2), torch.zeros(4), torch.zeros(1), torch.zeros(2)
        view, shared = base[1:], base.numpy()
        p = nn.Parameter(torch.ones(4)); p.grad = torch.ones(4)
        generator = torch.Generator().manual_seed(1)
        def states():
            return generator.get_state().tolist(), torch.get_rng_state().tolist()
        before = states()
    """)
    body = """
zeros.add_(1); view.fill_(3); print(); grown.resize_(100).fill_(1); swapped.data = torch.ones(5)
(p * x).sum().backward(); w.add_(p); p.requires_grad_(False)
torch.rand(2, generator=generator); torch.rand(2)
torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)"""
    inspect(torch_nb, body, ending)
    values = torch_nb("[t.tolist() for t in (zeros, shared, grown, swapped, p.grad, w[0])]")
    assert values == [[0, 0], [0] * 4, [0], [0, 0], [1] * 4, [2, 0, 0, 0]]
    assert torch_nb("p.requires_grad and w.is_leaf and not w.requires_grad and states() == before")
    assert torch.is_grad_enabled()
    assert torch.get_default_dtype() == torch.float32


def test_a_pending_backward_pass_still_works(torch_nb):
    torch_nb(
        "leaves = [torch.ones(4, requires_grad=True)]\nh = leaves[0] * x\nloss = (h * h).sum()"
    )
    inspect(torch_nb, "loss.backward()\nx.mul_(2); h.mul_(3); print()")
    assert torch_nb("leaves[0].grad") is None
    assert torch_nb("loss.backward()\nleaves[0].grad.tolist()") == [2, 8, 18, 32]


def test_views_retained_gradients_and_settings(torch_nb):
    torch_nb(
        "base = torch.zeros(2, 4); row = base[0]; x.requires_grad_(); h = x * 2; h.retain_grad(); loss = h.sum()"
    )
    body = (
        "row.add_(x); print(end=''); loss.backward(); torch.backends.cuda.enable_flash_sdp(False)"
    )
    inspect(
        torch_nb, f"{body}\ntorch.set_printoptions(precision=1); np.set_printoptions(precision=1)"
    )
    assert torch_nb("base.numpy().sum(), row.requires_grad, h.grad") == (0, False, None)
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch_nb("str(torch.tensor(0.125)), str(np.array([0.125]))") == (
        "tensor(0.1250)",
        "[0.125]",
    )


def test_a_lazy_module_stays_lazy(torch_nb):
    torch_nb("layer = nn.LazyLinear(3)")
    torch_nb("%trace layer(x)")
    assert torch_nb("layer.has_uninitialized_params()")
    assert torch_nb("layer(torch.ones(7)).shape") == (3,)


def test_a_cell_without_a_break_is_neither_run_nor_copied(torch_nb, monkeypatch):
    torch_nb("""
        runs = []
        @torch.library.custom_op("isolation::counted", mutates_args=())
        def counted(a: torch.Tensor) -> torch.Tensor:
            print("ran")
            return a.clone()
        counted.register_fake(torch.empty_like)
    """)
    monkeypatch.setattr(snapshot, "_check_memory", lambda _: pytest.fail("values were copied"))
    assert torch_nb("%trace counted(x.add_(1))").inputs == ("x",)
    assert torch_nb["x"].tolist() == [1, 2, 3, 4]


def test_a_copy_that_would_not_fit_is_refused(torch_nb, monkeypatch):
    monkeypatch.setattr(snapshot.psutil, "virtual_memory", lambda: type("", (), {"available": 8}))
    with pytest.raises(UsageError, match="Nothing was changed"):
        torch_nb("%%trace\nx.add_(1)\nprint()\nx + 1")
    assert torch_nb["x"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("wrapped", ["branchy", "nn.Sequential(nn.Tanh(), Branchy())"])
def test_the_users_compiled_functions_are_left_alone(torch_nb, wrapped):
    torch_nb(f"""
        def branchy(a):
            b = a * 2
            return b.sin() if b.sum() > -1e9 else b.cos()
        class Branchy(nn.Module):
            def forward(self, a):
                return branchy(a)
        compiles = []
        def backend(graph, inputs):
            compiles.append(any(isinstance(i, torch.SymInt) for i in inputs))
            return graph.forward
        mine = torch.compile({wrapped}, backend=backend)
        mine(x)
    """)
    first = list(torch_nb["compiles"])
    for size in range(5, 16):  # past Dynamo's limit of 8
        trace = torch_nb(f"y = torch.ones({size})\n%trace mine(y) + 1")
        sines = [node for node in trace.stages["fx"].nodes if node.op == "sin"]
        assert [node.shapes for node in sines] == [((size,),)]
    torch_nb("mine(x)")
    assert torch_nb["compiles"] == first
    torch_nb("mine(torch.ones(50))")
    assert len(torch_nb["compiles"]) > len(first)


@ENDINGS
def test_jax_state(jax_nb, ending):
    jax_nb("""
        p, ref, gift = {'w': w}, jax.new_ref(jnp.zeros(4)), x + 1
        spend = jax.jit(lambda a: a + 1, donate_argnums=0)
    """)
    body = (
        "p['w'] = p['w'] - x; ref[0] = 1.0; spend(gift); jax.config.update('jax_debug_nans', True)"
    )
    inspect(jax_nb, body, ending)
    assert jax_nb["p"]["w"] is jax_nb["w"]
    assert jax_nb("ref[...].tolist(), gift.tolist()") == ([0] * 4, [2, 3, 4, 5])
    assert not jax.config.jax_debug_nans
    held = gc.get_referents(jax_nb["p"], jax_nb.names)
    assert not [value for value in held if isinstance(value, jax.core.Tracer)]


def test_a_jitted_helper_keeps_neither_a_tracer_nor_a_trace(jax_nb):
    jax_nb("scale = 1\nf = jax.jit(lambda a: a @ w * scale)\nbody = lambda c, _: (c @ w, None)")
    assert set(jax_nb("%trace f(x) + lax.scan(body, x, length=1)[0]").inputs) == {"x", "w"}
    jax_nb("scale = 10")
    assert jax_nb("(f(x) + lax.scan(body, x, length=1)[0]).tolist()") == [22, 44, 66, 88]


def test_an_interrupt_while_restoring_waits():
    steps = []
    with pytest.raises(KeyboardInterrupt), deferred_interrupts():
        signal.raise_signal(signal.SIGINT)
        steps.append("restored")
    assert steps == ["restored"]
