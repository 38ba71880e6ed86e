"""`%%bench` on PyTorch cells. Each compilation takes seconds, so a test checks many things."""

import os

import pytest
import torch
from brevity import brief  # noqa: F401

import kernelext
from kernelext.features.bench.torch import profiler
from kernelext.support.errors import Unavailable, UsageError


@pytest.mark.torch_release
def test_kernels_forward_and_backward(torch_nb, capfd):
    torch_nb("a, u, v = torch.randn(256, 128), torch.randn(128, 512), torch.randn(512, 2)")
    threads = torch.get_num_threads()
    bench = torch_nb("""
        %%bench -d cpu --grad --wrt u
        h = a @ u
        h = h.tanh()
        h @ v
    """)
    assert repr(bench) == "Bench(torch: eager and compiled on cpu:0)"
    eager, compiled = bench.rows
    assert eager.compile_seconds == 0 < compiled.compile_seconds
    assert eager.threads == threads == torch.get_num_threads()
    assert eager.peak_bytes >= 2 * 256 * 512 * 4 and compiled.peak_bytes >= 256 * 512 * 4
    assert all(bench.trace.times.kernels)
    products = [timed for timed in bench.profile.kernels if timed.kernel.name == "mm"]
    assert sorted((t.kernel.lines, t.kernel.backward, t.launches) for t in products) == [
        ((line,), backward, 1) for line in (2, 4) for backward in (False, True)
    ]
    assert set(bench.profile.lines) == {2, 3, 4}
    assert not torch_nb["u"].requires_grad and torch_nb["u"].grad is None
    assert "USDT" not in capfd.readouterr().err and not torch.autograd._profiler_enabled()


def test_in_place_with_a_break_leaves_everything(torch_nb):
    torch_nb("""
        compiles, log = [], []
        def backend(graph, inputs):
            compiles.append(1)
            return graph
        double = torch.compile(lambda t: t * 2, backend=backend)
        double(x)
        @torch.compiler.disable
        def fresh(t):
            assert t.tolist() == [2, 3, 4, 5] and not log
            log.append(torch.rand(1))
    """)
    random_state, names = torch.get_rng_state(), set(torch_nb.names)
    bench = torch_nb("""
        %%bench -d cpu
        x.add_(1)
        fresh(x)
        double(x)
    """)
    assert [row.runs for row in bench.rows] == [5, 5]
    found = {(finding.kind, finding.line) for finding in bench.findings}
    assert ("graph_break", 3) in found and ("recompile", None) not in found
    assert set(bench.profile.lines) == {2, 4}
    assert torch_nb["x"].tolist() == [1, 2, 3, 4] and torch_nb["log"] == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not [name for name in torch_nb.names.keys() - names if name.startswith("__")]
    assert torch_nb("double(x).tolist()") == [2, 4, 6, 8] and torch_nb["compiles"] == [1]


def test_a_training_step_through_the_python_function_compiles_once(torch_nb):
    torch_nb("""
        import kernelext
        net = nn.Linear(4, 1, bias=False)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        def step(v):
            net(v).sum().backward()
            opt.step()
    """)
    before = torch_nb["net"].weight.tolist()
    bench = torch_nb("kernelext.bench(step, w, device='cpu')")
    assert [row.mode for row in bench.rows] == ["eager", "compiled"]
    assert "recompile" not in {finding.kind for finding in bench.findings}
    assert torch_nb["net"].weight.tolist() == before and torch_nb["net"].weight.grad is None


def test_an_interrupt_in_the_profiler():
    def cell(t):
        t.mul_(2)
        if torch.autograd._profiler_enabled():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernelext.bench(cell, x := torch.ones(2), device="cpu")
    assert not torch.autograd._profiler_enabled() and x.tolist() == [1, 1]


def test_the_users_error_is_raised_as_itself(torch_nb):
    with pytest.raises(RuntimeError, match="size") as caught:
        torch_nb("%%bench -d cpu\nx.add_(1)\nx @ torch.ones(3)")
    assert not hasattr(caught.value, "__notes__") and torch_nb["x"].tolist() == [1, 2, 3, 4]


def test_out_of_memory(torch_nb):
    with pytest.raises(Unavailable, match="eager on cpu:0 ran out of memory"):
        torch_nb("%bench -d cpu torch.empty(2**58)")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%bench --jvp x * 2", "a single --grad"),
        ("%bench --grad x.argmax()", "no floating-point output"),
        ("m = x.to('meta')\n%bench m + 1", "`m` is a meta tensor"),
    ],
)
def test_refusals(torch_nb, cell, message):
    with pytest.raises(UsageError, match=message):
        torch_nb(cell)


@pytest.mark.cuda
def test_on_a_gpu():
    a = torch.randn(2048, 2048)
    bench = kernelext.bench(lambda a: (a @ a).tanh(), a, device="cuda")
    assert all(row.execution > 0 and row.peak_bytes >= a.nbytes for row in bench.rows)
    assert {timed.kernel.language for timed in bench.profile.kernels} == {"library", "triton"}
    assert a.is_cpu and bench.profile.peaks.flops > 0


@pytest.mark.mps
def test_on_an_apple_gpu():
    bench = kernelext.bench(lambda a: (a @ a).tanh(), torch.randn(1024, 1024), device="mps")
    assert [row.mode for row in bench.rows if row.dispatch <= row.median] == ["eager", "compiled"]
    assert bench.trace.target == "metal" and not bench.profiles


def test_there_is_no_ratio_if_compiling_drops_the_work(torch_nb):
    from kernelext.views.bench.words import verdict

    bench = torch_nb("%%bench --text\nout = x @ w\nout.shape")
    assert verdict(bench).startswith("No comparison")
    assert [f.line for f in bench.findings if f.kind == "no_outputs"] == [2]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_profilers_search_for_a_gpu_is_an_error_only_on_one(capfd, on_gpu):
    search = "ERROR:2026-01-01 1:1 DeviceProperties.cpp:56] gpuGetDeviceCount failed with code 35\n"
    with profiler._quietly(on_gpu):
        os.write(2, f"USDT: profiler_stop\n{search}ERROR: another\n".encode())
    assert capfd.readouterr().err == search * on_gpu + "ERROR: another\n"
