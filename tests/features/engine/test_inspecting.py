"""The inspecting magics give on an engine what they give here."""

import gc
import sys
import threading

import pytest
from engines import HOST

import kernelext
from engine.helpers import SERVER, ask
from kernelext.features.engine.parcels import Unpacker
from kernelext.support import progress
from kernelext.support.errors import UsageError


@pytest.mark.triton
def test_a_trace_is_the_local_one_and_computes_the_rest_there(torch_nb, tmp_path, monkeypatch):
    needed, find = set(), Unpacker.find_class

    def finding(self, module, name):
        needed.add(module.partition(".")[0])
        return find(self, module, name)

    monkeypatch.setattr(Unpacker, "find_class", finding)
    torch_nb.typed("\n\ndef norm(v):\n    return v * torch.rsqrt(v.pow(2).mean())")
    number, steps = torch_nb.last_number, []
    with progress.watching(steps.append):
        trace = torch_nb("%%kernels --on gpu -t h100\nx.add_(1)\nnorm(x)")
    assert torch_nb["x"].sum() == 10 and any(step.startswith(f"{HOST}: ") for step in steps)
    assert isinstance(trace, kernelext.Trace) and trace.host == HOST and HOST in repr(trace)
    assert trace.sources[1].label == f"In [{number}]"
    kernel = next(each for each in trace.kernels if "rsqrt" in each.text)
    assert 3 in kernel.lines and (f"In [{number}]", 4) in kernel.frames
    assert "ptx" not in kernel.stages.computed
    seen = []  # the widget asks from a thread
    asking = threading.Thread(target=lambda: seen.append(kernel.stages["ptx"].text))
    asking.start(), asking.join()
    assert ".target sm_90" in seen[0] and kernel.config.registers > 0
    assert "@triton.jit" in kernel.cells()[0] and trace.estimate.fits and trace.complete
    other = trace.on("cpu")
    assert other is trace.on("cpu") and other.on("h100") is trace and other.host == HOST
    assert needed - sys.stdlib_module_names == {"kernelext"}  # as a Mac has no Triton
    trace.save(tmp_path / "t.json")
    loaded = kernelext.load(tmp_path / "t.json")
    assert loaded.host == HOST and loaded.kernels[0].stages["ptx"].text == seen[0]


def test_a_jax_trace_equals_the_local_one_and_is_released(jax_nb, gpu):
    cell = "%%kernels {}\nh = jnp.tanh(w @ x)\n(w @ h).sum()"
    here, trace = jax_nb(cell.format("")), jax_nb(cell.format("--on gpu"))
    assert [(k.ops, k.lines) for k in trace.kernels] == [(k.ops, k.lines) for k in here.kernels]
    assert (trace.flops, trace.launches, here.host) == (here.flops, here.launches, None)
    assert all(any(b.producer is k for k in trace.kernels) for b in trace.boundaries)
    assert trace.boundaries and list(trace.passes) == list(here.passes)
    assert trace.passes[list(trace.passes)[-1]].text and not kernelext.irdiff(here, trace).changed
    with pytest.raises(UsageError, match="Unknown target 'h1000'"):
        trace.on("h1000")
    kept = ask(gpu, f"set({SERVER}.results)")
    name = list(ask(gpu, f"list({SERVER}.results)"))[-1]
    del trace
    jax_nb("%reload_ext kernelext"), jax_nb.names.pop("_", None), gc.collect()
    kernelext.devices(on=gpu)
    assert name in kept - ask(gpu, f"set({SERVER}.results)")


def test_functions_take_on_and_results_say_their_host(jax_nb, gpu, capsys):
    jax_nb("def f(v): return jnp.sin(v) * 2")
    f, x = jax_nb["f"], jax_nb["x"]
    value, run = kernelext.run_on(f, x, on=gpu, receipt=True)
    check, bench = kernelext.check(f, x, on=gpu.client), kernelext.bench(f, x, on=gpu.client[:])
    devices = jax_nb("%devices --on gpu")
    assert value.tolist() == f(x).tolist() and check.ok and len(bench.rows) == 2
    assert bench.profile.trace is bench.trace and bench.trace.sources[0].lines[0][1].startswith(
        "def f"
    )
    assert [row.name for row in devices.rows if row.framework == "jax"] == ["cpu:0", "cpu:1"]
    assert not any("%pip" in str(need) for each in devices.targets for need in each.needs)
    for result in (run, check, bench, bench.trace, devices):
        kernelext.views.registry.display(result)
        assert result.host == HOST and HOST in capsys.readouterr().out


def test_meta_tensors_and_sparse_inputs_can_be_inspected(either_nb):
    if "jax" in either_nb.names:
        either_nb("from jax.experimental import sparse; m = sparse.BCOO.fromdense(w)")
        assert either_nb("%trace --on gpu m @ x").layouts["m"].nnz == 4
    else:
        either_nb(
            "big = nn.Linear(2**20, 2**20, False, 'meta'); v = torch.empty(2**20, device='meta')"
        )
        assert either_nb("%kernels --on gpu --eager big(v)").flops == 2 * 2**40


@pytest.mark.triton
def test_a_triton_kernel_travels_and_a_metal_one_is_refused(torch_nb, there):
    torch_nb("""
    %%triton
    @triton.jit
    def doubled(v):
        return 2 * v
    @triton.autotune([triton.Config({"BLOCK": 4})], key=[])
    @triton.jit
    def twice(p, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(p + at, doubled(tl.load(p + at)))
    """)
    there("twice[1,](x)")
    assert torch_nb["x"].tolist() == [2, 4, 6, 8]
    from kernelext.features.metal import EmulatedKernel

    torch_nb.names["shade"] = EmulatedKernel("shade", 1024, None, None)
    with pytest.raises(UsageError, match=r"`shade` \(EmulatedKernel\) can't be sent.*%%metal"):
        there("shade(x)")
