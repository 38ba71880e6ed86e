"""Work that runs outside a compiled graph is listed in its place, and `--eager` lists only that."""

import pytest
import torch
from magics.test_magics import in_fresh_shell
from reading import found, names
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import kernelext
from kernelext.backends.torch.eager import recorder

pytestmark = pytest.mark.torch_release


def test_the_operators_are_those_that_eager_dispatches_and_a_view_launches_nothing(gpu_nb):
    cell = "y = L(z).view(-1, 64).t().relu()\ny.sum().backward()"
    trace, seen = gpu_nb(f"%%kernels -t cpu --eager\n{cell}"), []

    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend([str(op)] * (op is not torch.ops.aten.detach.default))
            return op(*args, **(kwargs or {}))

    with Seeing():
        gpu_nb(cell)
    assert [node.op for node in trace.stages["aten"].nodes] == seen
    assert names(trace, backward=False) == ["addmm", "relu", "sum", "ones_like"]
    assert all(kernel.eager and kernel.language == "library" for kernel in trace.kernels)
    assert (next(iter(trace.stages)), trace.complete) == ("aten", True)
    assert trace.launches == sum(kernel.calls for kernel in trace.kernels)


def test_each_eager_kernel_has_its_line_flops_and_bytes(gpu_nb):
    trace = gpu_nb("%%kernels -t h100 --eager --grad\ny = L(z)\ny.tanh()")
    product, tanh = trace.kernels[:2]
    assert (product.lines, product.flops) == ((2,), 2 * 64 * 256 * 256)
    assert product.bytes_read == 4 * (64 * 256 + 256 * 256 + 256)
    assert (tanh.lines, tanh.bytes_read, tanh.bytes_written) == ((3,), 65536, 65536)
    assert [(k.name, k.lines) for k in trace.kernels if k.backward][:2] == [
        ("aten.tanh_backward", (3,)),
        ("aten.mm", (2,)),
    ]
    with FlopCounterMode(display=False) as counter:
        gpu_nb("L(z).tanh().sum().backward()")
    assert trace.flops == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_eager_work_stands_between_the_graphs(gpu_nb):
    gpu_nb("@torch.compiler.disable\ndef plain(v): return v.cumsum(0)")
    trace = gpu_nb("%%kernels -t h100\ny = z.sin() * 2\ny = plain(y)\ny.cos() * 2")
    assert [(k.lines, k.eager) for k in trace.kernels] == [
        ((2,), False),
        ((3,), True),
        ((4,), False),
    ]
    assert (trace.launches, trace.complete) == (3, True)


def test_on_the_tensors_own_device_it_needs_no_dynamo_and_no_helper():
    ask = "import sys, psutil; print('torch._dynamo' in sys.modules, psutil.Process().children())"
    cells = ("import torch; x = torch.ones(4)", "t = %kernels --eager x.sin()", "print(t.launches)")
    assert in_fresh_shell(*cells, ask) == "1\nFalse []\n"


def test_an_eager_trace_is_saved_whole(gpu_nb, tmp_path):
    trace = gpu_nb("%kernels -t h100 --eager --grad L(z).relu()")
    trace.save(tmp_path / "eager.json")
    loaded = kernelext.load(tmp_path / "eager.json")
    assert (loaded.kernels, loaded.launches, loaded.complete) == (
        trace.kernels,
        trace.launches,
        True,
    )


def test_past_the_limit_the_trace_ends_and_says_so(gpu_nb, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_OPERATORS", 50)
    trace = gpu_nb("%%kernels -t h100 --eager\nwhile True:\n    y = z * 2")
    assert (trace.launches, trace.complete) == (50, False)
    assert [line for line, _ in found(trace, "incomplete")] == [3]


def test_a_branch_on_a_meta_tensors_value_ends_the_trace(gpu_nb):
    gpu_nb("m = torch.empty(8, device='meta')")
    trace = gpu_nb("%%kernels -t h100\ny = m.sin()\nif y.sum() > 0:\n    y = y.cos()")
    assert (trace.complete, [line for line, _ in found(trace, "incomplete")]) == (False, [3])
    assert "what the trace doesn't reach" in trace.costs.uncounted
    assert not found(trace, "fallback")
