"""`%%check` on PyTorch cells: what it compares, and how it finds a wrong kernel."""

import subprocess
import sys

import corruption
import pytest
import torch
from IPython.core.error import UsageError

import kernelext

TARGETS = ["cpu", "metal", pytest.param("h100", marks=pytest.mark.triton)]
EVERY = "-t cpu -t metal" + " -t h100" * (sys.platform == "linux")


def matched(nb, cell, flags=""):
    check = nb(f"%%check {EVERY} {flags}\n{cell}")
    assert {(row.status, row.kernels_run > 0) for row in check.rows} == {("match", True)}, (
        check.findings
    )
    assert check.ok
    return check


@pytest.mark.torch_release
def test_outputs_changes_and_gradients_are_compared(torch_nb):
    torch_nb("m = torch.randn(5, 4); total = torch.zeros(4); w.requires_grad_()")
    check = matched(
        torch_nb, "y = (m @ w).tanh()\ntotal.add_(y.detach().sum(0))\ny.softmax(1)", "--grad"
    )
    for row in check.rows:
        assert set(row.compared) == {"result", "total (in place)", "grad w"}
        assert row.emulated == (
            row.target != "cpu" and not (row.target == "metal" and torch.mps.is_available())
        )
        assert row.library_calls == 2
        assert row.max_abs_error < 1e-5
    assert not torch_nb["total"].any()
    assert torch_nb["w"].grad is None
    assert "y" not in torch_nb.names


def test_the_default_is_what_is_attached(torch_nb):
    check = torch_nb("%check x.exp()")
    assert check.rows[0].target == "cpu"
    assert check.ok and not any(row.emulated for row in check.rows)


def test_the_python_function():
    check = kernelext.check(torch.special.expit, torch.randn(9), target=["cpu", "tpu"], grad=True)
    assert repr(check) == "Check(cpu: match, tpu: unavailable)"
    assert check.ok


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("F.dropout(w, 0.5) + torch.rand(4)", id="random"),
        pytest.param("y = x.sin()\ny.cos() if y.sum() > 0 else y.exp()", id="a graph break"),
        pytest.param("e = torch.empty_like(w)\ne[:2] = w[:2] * 3\ne", id="uninitialized"),
        pytest.param("y = w * 2\ny.t()[1:], w[0], y", id="views"),
        pytest.param("(x - 2).log(), 1 / (x - 2)", id="not finite"),
        pytest.param("(w.half() * 1.1).softmax(0), (x.bfloat16() / 3).exp()", id="narrow floats"),
        pytest.param(
            "q = w[None, None] + 1\nF.scaled_dot_product_attention(q, q, q, is_causal=True) * 2",
            id="attention",
        ),
    ],
)
def test_cells_that_match(torch_nb, cell):
    before = torch.get_rng_state()
    matched(torch_nb, cell)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.torch_release
def test_dynamic_shapes(torch_nb):
    torch_nb("m = torch.randn(6, 50); torch._dynamo.mark_dynamic(m, 0)")
    matched(torch_nb, "(m * m.shape[0]).sum(1)")
    assert "ks0" in torch_nb("%kernels -t metal (m * m.shape[0]).sum(1)").kernels[0].text


def test_a_training_step_leaves_the_model_alone(torch_nb):
    torch_nb(
        "net = nn.Linear(4, 3); opt = torch.optim.Adam(net.parameters()); old = net.weight.clone()"
    )
    check = matched(torch_nb, "net(w).relu().sum().backward()\nopt.step()")
    assert {"grad net.weight", "net.weight (in place)"} <= set(check.rows[0].compared)
    assert torch.equal(torch_nb["net"].weight, torch_nb["old"])
    assert torch_nb["net"].weight.grad is None and not torch_nb["opt"].state


@pytest.mark.torch_release
def test_a_custom_operator_runs_in_the_notebook(torch_nb):
    torch_nb("""
        @torch.library.custom_op("checked::twice", mutates_args=())
        def twice(a: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(a.numpy() * 2)
        twice.register_fake(lambda a: torch.empty_like(a))
    """)
    assert {row.library_calls for row in matched(torch_nb, "twice(x.sin()).cos()").rows} == {1}


@pytest.mark.parametrize("cell", ["m.softmax(1) * 64", "F.layer_norm(m, (100,)) * 77"])
def test_a_gradient_that_cancels_is_rounding_unless_a_tolerance_is_given(torch_nb, cell):
    torch_nb("m = torch.randn(64, 100)")
    assert "rounding" in matched(torch_nb, cell, "--grad").rows[1].message
    (row,) = torch_nb(f"%%check -t metal --grad --atol 1e-7 --rtol 0.5\n{cell}").rows
    assert (row.status, row.mismatch.output) == ("mismatch", "grad m")


CELL = """
a = m.exp().sum(1, keepdim=True)
b = (m / a) @ v
c = b * 40
d = c.sin()
(d + 1).relu() @ v
"""
SOUND_THEN_FAULTY = """
import runpy, sys
sys.modules["kernelext"] = None
runpy.run_path("repro.py")
print("Now with a wrong sine")
import torch, torch._functorch.config
from torch._inductor.lowering import lowerings
lowerings[torch.ops.aten.sin.default] = lowerings[torch.ops.aten.cos.default]
torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
torch.compiler.reset()
runpy.run_path("repro.py")
"""


@pytest.fixture(scope="class")
def wrong_sine():
    with corruption.miscompiling("sin", corruption.too_large_above_one):
        yield


@pytest.mark.usefixtures("wrong_sine")
class TestACorruptedKernel:
    @pytest.fixture(autouse=True)
    def inputs(self, torch_nb):
        torch_nb("m = torch.randn(16, 32); v = torch.randn(32, 32)")

    @pytest.mark.parametrize("target", TARGETS)
    @pytest.mark.torch_release
    def test_is_named_with_its_line(self, torch_nb, target):
        check = torch_nb(f"%%check -t {target}{CELL}")
        (row,) = check.rows
        assert (row.status, row.line, check.ok) == ("mismatch", 5, False)
        kernels = torch_nb(f"%%kernels -t {target}{CELL}").kernels
        assert [row.kernel.name] == [kernel.name for kernel in kernels if "sin" in kernel.ops]
        assert row.kernel.name != kernels[0].name
        blamed = [row.kernel.text.split("\n")[n - 1] for n in row.kernel_lines]
        assert "sin(" in "".join(blamed) and "40" not in "".join(blamed)
        assert [(f.kind, f.line) for f in check.findings] == [("mismatch", 5)]

    def test_gives_the_worst_element_and_where_the_rest_lie(self, torch_nb):
        torch_nb("m = torch.zeros(16, 32); m[3, 8:12] = torch.tensor([2.0, 9, 3, 4])")
        wrong = torch_nb("%check -t metal m.sin()").rows[0].mismatch
        assert (wrong.count, wrong.index, wrong.got) == (4, (3, 9), 9)
        assert wrong.expected == pytest.approx(0.41211848) == wrong.exact
        assert [list(axis) for axis in wrong.errors.nonzero()] == [[3] * 4, [8, 9, 10, 11]]

    def test_is_found_in_the_backward_pass(self, torch_nb):
        cell = "a = m * 2\nb = a.cos()\nb.tanh()"
        assert torch_nb(f"%%check -t metal\n{cell}").ok
        (row,) = torch_nb(f"%%check -t metal --grad\n{cell}").rows
        assert (row.mismatch.output, row.line, row.kernel.backward) == ("grad m", 3, True)

    def test_is_found_in_a_change_in_place(self, torch_nb):
        (row,) = torch_nb("%%check -t metal\ny = v + 1\nm.sin_()\ny").rows
        assert (row.mismatch.output, row.line) == ("m (in place)", 3)

    def test_is_found_past_a_graph_break(self, torch_nb):
        (row,) = torch_nb("%%check -t metal\ny = m * 3\nprint(end='')\nz = y + 1\nz.sin()").rows
        assert (row.status, row.line) == ("mismatch", 5)

    def test_names_its_line_outside_the_cell(self, torch_nb):
        torch_nb("def wave(a):\n    return a.sin()")
        number = torch_nb.last_number
        (row,) = torch_nb("%check -t metal wave(m)").rows
        assert row.message.endswith(f"(In [{number}], line 2)")

    def test_passes_with_a_loose_tolerance(self, torch_nb):
        assert torch_nb("%check -t metal --atol 100 m.sin()").ok

    def test_has_a_script_that_needs_only_torch(self, torch_nb, tmp_path):
        (row,) = torch_nb(f"%%check -t cpu --grad{CELL}").rows
        (tmp_path / "repro.py").write_text(row.script)
        command = [sys.executable, "-c", SOUND_THEN_FAULTY]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.stdout == "It matches on cpu\nNow with a wrong sine\n", done.stderr
        assert "Tensor-likes are not close" in done.stderr


@pytest.mark.parametrize("target", TARGETS[1:])
def test_too_much_work_is_refused_with_a_way_on(torch_nb, target):
    torch_nb("tall, wide = torch.ones(2**16, 1), torch.ones(2**16)")
    cell = "if x.sum() > 0: y = (tall[:2**9] * wide).exp().sum(1)\ny"
    check = torch_nb(f"%%check -t {target} --limit 0.125\n{cell}")
    assert (check.rows[0].status, check.rows[0].kernels_run, check.ok) == ("unavailable", 0, False)
    assert "would take about" in check.rows[0].message and "--limit" in check.rows[0].message


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%check --rtol tight x", "--rtol"),
        ("%check --atol nan x", "at least 0"),
        ("%check -t metall x", "Did you mean 'metal'?"),
        ("%check ghost + 1", "`ghost` is a meta tensor"),
    ],
)
def test_bad_input_gets_one_line(torch_nb, cell, message):
    torch_nb("ghost = torch.ones(2, device='meta')")
    with pytest.raises(UsageError, match=message) as caught:
        torch_nb(cell)
    assert "\n" not in str(caught.value)


def test_a_cell_with_no_graph_is_not_called_a_match(torch_nb):
    check = torch_nb("%check -t cpu x.tolist")
    assert not check.ok
    assert check.rows[0].message == "Nothing in this cell is compiled."


@pytest.mark.parametrize(
    ("target", "device"),
    [
        pytest.param("cuda", "cuda", marks=pytest.mark.cuda),
        pytest.param("metal", "mps", marks=pytest.mark.mps),
    ],
)
@pytest.mark.parametrize("placed", [False, True])
def test_an_attached_gpu_runs_its_own_kernels(torch_nb, target, device, placed):
    torch_nb(f"m = torch.randn(64, 64, device={device if placed else 'cpu'!r})")
    (row,) = torch_nb(f"%check -t {target} --grad (m @ m).softmax(1).square()").rows
    assert (row.status, row.emulated) == ("match", False)
    assert row.kernels_run > 0
