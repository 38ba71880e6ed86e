"""The magics really run hand-written kernels, and `%%check` tries every candidate."""

import sys

import pytest
import torch
import triton_kernels

pytestmark = pytest.mark.triton

TUNED = """%%triton
@triton.autotune([triton.Config({{"BLOCK": n}}, num_warps=w) for n in (32, 8) for w in (2, 4)], [])
@triton.jit
def k(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    {}
grid = lambda meta: (triton.cdiv(40, meta["BLOCK"]),)
data = torch.arange(40.0)
"""
PACKAGE = """
import torch, triton, triton.language as tl
from . import maths

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, maths.square(tl.load(x + at, at < n)), at < n + {})

@torch.compiler.disable
def square(x):
    kernel[(1,)](x, out := torch.empty_like(x), len(x), BLOCK=8)
    return out
"""


@pytest.fixture
def package(torch_nb, tmp_path, monkeypatch):
    """Install a package of kernels that only the notebook can import."""

    def install(excess):
        (folder := tmp_path / "site-packages" / "fast").mkdir(parents=True)
        (folder / "__init__.py").write_text(PACKAGE.format(excess))
        (folder / "maths.py").write_text(
            "import triton\n@triton.jit\ndef square(v):\n  return v * v"
        )
        monkeypatch.syspath_prepend(folder.parent)
        torch_nb("import fast")

    yield install
    del sys.modules["fast"], sys.modules["fast.maths"]


@pytest.mark.torch_release
def test_a_right_softmax_matches_with_no_flags(torch_nb, capsys):
    torch_nb(triton_kernels.SOFTMAX.replace("%%triton", "import triton, triton.language as tl"))
    check = torch_nb("""
        %%check
        y = softmax(w.sin())
        torch.testing.assert_close(y, w.sin().softmax(1))
        y * 2
    """)
    (row,) = check.rows
    assert (row.target, row.status, row.own_kernels) == ("h100", "match", ("softmax_kernel",))
    assert row.emulated and row.kernels_run >= 3 and not check.findings
    assert "No fault found in softmax_kernel" in capsys.readouterr().out
    (row,) = torch_nb("%check -t cpu softmax(w)").rows
    assert row.status == "unavailable" and "needs a GPU target" in row.message


def test_rounding_is_no_mismatch_in_half_precision(torch_nb):
    torch_nb(triton_kernels.ATTENTION + "q, k, v = torch.randn(3, 1, 1, 100, 32).bfloat16()")
    (row,) = torch_nb("%check -t h100 attention(q.sin() * 3 + 1, k, v, True).float().sum(-1)").rows
    assert row.status == "match" and "2 autotuning candidates agree" in row.message


@pytest.mark.torch_release
def test_a_fault_under_a_later_candidate(torch_nb):
    torch_nb(TUNED.format("tl.store(out + at, tl.load(x + at, at < n), at < n + (BLOCK < 16))"))
    torch_nb("part = torch.zeros(36)")
    (row,) = torch_nb("%%check -t a100\nk[grid](data, part, 36)\npart").rows
    assert (row.status, row.line, row.kernel.name, row.kernel_lines) == ("undefined", 2, "k", (6,))
    assert "In `k`, on line 6: Program 4" in row.message and "was BLOCK=8." in row.message
    assert "tl.store" in row.kernel.text.split("\n")[5]
    assert not torch_nb["part"].any()


def test_a_grid_that_suits_only_the_first_candidate(torch_nb):
    torch_nb(TUNED.format("tl.store(out + at, tl.load(x + at, at < n) + 2, at < n)"))
    torch_nb("out = torch.zeros(40)")
    (row,) = torch_nb("%%check -t h100\nn = 40\nk[(2,)](data, out, n)").rows
    assert (row.status, row.line, row.mismatch.count, row.mismatch.index) == (
        "mismatch",
        3,
        24,
        (39,),
    )
    assert "With BLOCK=8 in place of BLOCK=32, `k` changes `out (in place)`" in row.message
    (row,) = torch_nb("%%check -t h100\nk[(1,)](data, y := torch.empty(40), 40)\ny").rows
    assert row.status == "undefined" and "nothing wrote, in 8 of 40 elements" in row.message


def test_partial_sums_may_follow_the_candidate(torch_nb):
    torch_nb(TUNED.format("tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0)))"))
    cell = "%%check -t h100\nsums = torch.zeros(8)\nk[grid](data, sums, 40)\nassert sums{} == 780"
    assert torch_nb(cell.format(".sum()")).ok
    (row,) = torch_nb(cell.format("[:2].sum()")).rows
    assert (row.status, row.line) == ("mismatch", 4) and "BLOCK=8" in row.message
    with pytest.raises(AssertionError) as raised:
        torch_nb(cell.format("[0]"))
    assert raised.value.__notes__ == ["`k` ran with the autotuning candidate BLOCK=32."]
    (row,) = torch_nb(cell.format(".sum()").replace("h100", "h100 --limit 0.001")).rows
    assert row.status == "unavailable" and "--limit" in row.message


@pytest.mark.torch_release
def test_a_training_step_of_a_llama_with_hand_written_norms(torch_nb):
    torch_nb(triton_kernels.LAYER_NORM)
    torch_nb("""
        import transformers
        config = transformers.LlamaConfig(vocab_size=32, hidden_size=24, intermediate_size=16,
                                          num_hidden_layers=1, num_attention_heads=2)
        model, ids = transformers.LlamaForCausalLM(config), torch.randint(32, (1, 6))
        model.model.norm = nn.LayerNorm(24)
        model(ids, labels=ids).loss.backward()
        ends, norm = (model.lm_head, model.model.embed_tokens), model.model.norm
        expected = [each.weight.grad.norm().item() for each in ends]
        model.zero_grad()
        norm.forward = lambda x: LayerNorm.apply(x, norm.weight, norm.bias)
    """)
    trace = torch_nb("""
        %%kernels -t h100 --eager
        model(ids.cuda(), labels=ids.cuda()).loss.backward()
        got = [each.weight.grad.norm().item() for each in ends]
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
    """)
    own = [(k.name, k.backward) for k in trace.kernels if k.name.startswith("norm_")]
    assert own == [("norm_forward", False), ("norm_backward", True)]
    assert trace.complete and not trace.findings
    assert torch_nb["model"].lm_head.weight.grad is None


def test_a_backward_kernel_is_checked_with_grad(torch_nb):
    torch_nb(triton_kernels.LAYER_NORM + "w.requires_grad_(); b = torch.randn(4)")
    (row,) = torch_nb("%check -t h100 --grad LayerNorm.apply(w, x, b).cos()").rows
    assert (row.status, row.own_kernels) == ("match", ("norm_forward", "norm_backward"))
    torch_nb(triton_kernels.LAYER_NORM.replace("DX + row * N + at", "DX + at"))
    (row,) = torch_nb("%check -t h100 --grad LayerNorm.apply(w, x, b).cos()").rows
    assert (row.status, row.kernel.name, row.kernel_lines) == ("undefined", "norm_backward", (31,))


def test_a_packages_kernel_runs_when_its_values_are_needed(torch_nb, package, capsys):
    package(0)
    trace = torch_nb("%%kernels -t h100\nif fast.square(x).sum() == 30:\n    x.cos()")
    assert any("cos" in kernel.name for kernel in trace.kernels)
    assert "approximate" not in {finding.kind for finding in trace.findings}
    assert torch_nb("%check fast.square(x)").rows[0].own_kernels == ("kernel",)


def test_a_packages_fault_names_its_file(torch_nb, package):
    package(1)
    (row,) = torch_nb("%check -t h100 fast.square(x)").rows
    assert row.status == "undefined" and "In `kernel`, on line 8 of __init__.py" in row.message
    assert torch_nb("%%kernels -t h100\ny = fast.square(x)\nx.sum().item()").complete
    trace = torch_nb("%%kernels -t h100\ny = fast.square(x)\ny.sum().item()")
    (ended,) = [finding for finding in trace.findings if finding.kind == "incomplete"]
    assert ended.line == 3 and "writes out[4], out of bounds" in ended.message


def test_a_traced_launch_leaves_the_notebooks_tensors_alone(torch_nb, capsys):
    torch_nb(triton_kernels.ADD)
    for target in ("cpu", "h100"):
        torch_nb(f"%%fx -t {target}\nadd_kernel[(1,)](x, x, x, 4, BLOCK=4)\nprint(x.tolist())")
        assert "[2.0, 4.0, 6.0, 8.0]" in capsys.readouterr().out
        assert torch_nb["x"].equal(torch.arange(1.0, 5.0))


def test_descriptors_from_the_host_under_a_check(torch_nb, kernel):
    kernel("source, out", "out.store([0, 0], source.load([0, 0]) * 2)")
    torch_nb("from triton.tools.tensor_descriptor import TensorDescriptor")
    check = torch_nb("""
        %%check -t h100
        y = torch.empty_like(w)
        k[(1,)](TensorDescriptor.from_tensor(w, [4, 4]), TensorDescriptor.from_tensor(y, [4, 4]))
        assert y.equal(w * 2)
    """)
    assert check.ok
    launch = "k[(1,)](*(TensorDescriptor.from_tensor(each, [4, 4]) for each in (w, w + 1)))"
    trace = torch_nb(f"%%kernels -t h100 --eager\n{launch}")
    assert [(k.name, k.bytes_written) for k in trace.kernels] == [("aten.add", 64), ("k", 64)]


COPY = TUNED.format("tl.store(out + at, tl.load(x + at, at < n), at < n)")


def test_an_operator_of_the_users_that_launches_a_kernel(torch_nb):
    torch_nb(COPY)
    torch_nb("""
        @torch.library.custom_op("checked::copy", mutates_args=())
        def copied(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            k[grid](x, out, len(x))
            return out
        copied.register_fake(torch.empty_like);
    """)
    (row,) = torch_nb("%check -t h100 copied(data).sin()").rows
    assert (row.status, row.own_kernels, row.library_calls) == ("match", ("k",), 1), row.message


def test_a_candidate_that_changes_only_the_optimizers_step(torch_nb):
    torch_nb(COPY)
    torch_nb("""
        class Copy(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            @staticmethod
            def backward(ctx, grad):
                k[(1,)](grad.contiguous(), out := torch.zeros_like(grad), 12)
                return out
        weight = torch.ones(12, requires_grad=True)
        sgd = torch.optim.SGD([weight], 0.1, foreach=True)
    """)
    cell = "%%check -t h100\nCopy.apply(weight).sum().backward()\nsgd.step()\nsgd.zero_grad()"
    (row,) = torch_nb(cell).rows
    assert row.status == "mismatch" and "changes `weight (in place)` in 4 of 12" in row.message


def test_candidates_that_differ_where_the_cell_doesnt_look(torch_nb):
    torch_nb(COPY)
    cell = "%%check -t h100\nout = torch.zeros(12)\nk[(1,)](data, out, 12)\n"
    (row,) = torch_nb(cell).rows
    assert row.status == "unavailable" and "`k` writes other values" in row.message
    (row,) = torch_nb(cell + "torch.testing.assert_close(out[:8], data[:8])").rows
    assert row.status == "match" and "writes other values, but no output" in row.message
    (row,) = torch_nb(cell.replace("(data", "(data.cpu()") + "out").rows
    assert row.status == "unavailable" and "`x` of `k` is on the CPU" in row.message


@pytest.mark.parametrize(
    ("kept", "status"), [("", "undefined"), ("restore_value=['out']", "match")]
)
def test_an_update_that_the_autotuner_would_repeat(torch_nb, kept, status):
    cell = TUNED.format("tl.atomic_add(out + at, tl.load(x + at, at < n), at < n)")
    torch_nb(cell.replace("[])", f"[], {kept})"))
    (row,) = torch_nb("%%check -t h100\nk[grid](data, out := data * 0, 36)\nout").rows
    assert row.status == status
    assert ("Name `out` in `restore_value`" in row.message) == (not kept)


def test_a_sum_that_cancels_is_no_mismatch(torch_nb):
    torch_nb("""
        %%triton
        @triton.autotune([triton.Config({"B": 32}), triton.Config({"B": 256})], [])
        @triton.jit
        def k(x, out, B: tl.constexpr):
            total = tl.zeros([B], tl.float32)
            for at in range(0, 512, B):
                total += tl.load(x + tl.program_id(0) * 512 + at + tl.arange(0, B))
            tl.store(out + tl.program_id(0), tl.sum(total))
        centred = F.layer_norm(torch.randn(8, 512), [512])
    """)
    (row,) = torch_nb("%%check -t h100\nk[(8,)](centred, out := torch.empty(8))\nout").rows
    assert row.status == "match" and "2 autotuning candidates agree" in row.message
