"""Files that a release wrote must load for ever. Never edit or renew those in `version1/`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import kernelext

FILES = Path(__file__).with_name("version1")


def test_a_timed_jax_gradient():
    trace = kernelext.load(FILES / "jax.json")
    assert repr(trace) == (
        "Trace(jax for cpu; inputs: x, w; stages: jaxpr, saved, stablehlo, hlo, llvm, asm)"
    )
    assert trace.sources[1].lines == ((1, "def act(v):"), (2, "    return jnp.tanh(v)"))
    jaxpr = trace.stages["jaxpr"]
    product, tanh, *_ = jaxpr.nodes
    assert (product.op, product.lines, product.shapes) == ("dot_general", (2,), ((2, 8),))
    assert (product.flops, product.runs, product.backward) == (2 * 2 * 4 * 8, 1, False)
    assert tanh.inputs == ((product.id, 0),) and tanh.origins[0].places == ((0, 3), (1, 2))
    assert jaxpr.lines_for(2) == [2, 3, 4, 5, 13, 14, 15, 16, 17]
    assert [(each.op, each.nbytes) for each in trace.saved] == [
        ("sub", 64),
        ("tanh", 64),
        ("input", 32),
    ]
    assert [(k.lines, k.backward) for k in trace.kernels] == [
        ((2,), False),
        ((3,), True),
        ((2,), True),
    ]
    assert trace.kernel_graph is trace.stages["hlo"]
    assert trace.flops == 2 * 128 + 6 * 16
    assert sum(trace.heat.values()) == pytest.approx(1.252e-6 + 7.21e-7 + 7.31e-7)


def test_torch_for_two_targets():
    trace = kernelext.load(FILES / "torch.json")
    assert (trace.target, trace.attached, trace.opens_on) == ("h100", False, "kernels")
    assert [(f.kind, f.line) for f in trace.findings] == [("graph_break", 3)]
    assert [k.language for k in trace.kernels] == ["library", "triton"]
    assert [k.language for k in trace.beside[0].kernels] == ["library", "metal"]
    kernel = trace.kernels[1]
    assert (str(kernel.launch), kernel.resources.registers) == ("grid 1, group 32", 10)
    assert "tt.func" in kernel.stages["ttir"].text and kernel.stages["ttir"].lines_for(4)
    assert trace.stages["aten"].nodes[0].op == "aten.mm.default"
    assert trace.flops == 128 + 2 * 16


def test_collectives_and_lazy_graphs():
    (collective,) = kernelext.load(FILES / "sharded.json").collectives
    assert (collective.kind, collective.group_size, collective.line) == ("all-reduce", 4, 2)
    graphs = kernelext.load(FILES / "lazy.json").stages["lazy"].graphs
    assert [(graph.line, graph.reused) for graph in graphs] == [(2, True), (None, True)]


@pytest.mark.parametrize("name", ["jax", "torch", "sharded", "lazy"])
def test_nothing_is_lost_by_saving_again(name, tmp_path):
    kernelext.load(FILES / f"{name}.json").save(tmp_path / "again.json")
    old, new = (
        json.loads(path.read_bytes()) | {"written_by": ""}
        for path in (FILES / f"{name}.json", tmp_path / "again.json")
    )
    assert new == old


def test_with_neither_framework(tmp_path):
    script = f"""
import pathlib, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "torch", "triton"]))  # importing one now fails
import kernelext
for file in sorted(pathlib.Path({str(FILES)!r}).iterdir()):
    trace = kernelext.load(file)
    trace._ipython_display_()
    assert trace.widget().payload
    trace.save(file.stem + ".html")
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert b"multiply_add_fusion" in run.stdout and b"triton_poi_fused_add_relu_0" in run.stdout
    assert len(list(tmp_path.glob("*.html"))) == 4
