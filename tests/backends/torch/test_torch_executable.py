"""What `%%bench` times is what it shows, and each step of lowering can be observed."""

import re
from pathlib import Path

import pytest
import torch

from kernelext.backends.torch import hooks
from kernelext.worker import helper

pytestmark = pytest.mark.torch_release
STEP = """
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    def loss_of(x):
        h = model(x)
        torch._dynamo.graph_break()
        return h.square().mean()
"""


def code_lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


@pytest.mark.parametrize("cell", ["--grad\nloss_of(w)", "\nloss_of(w).backward()"])
def test_a_bench_compiles_once_and_shows_the_code_that_ran(torch_nb, monkeypatch, cell):
    torch_nb(STEP)
    with monkeypatch.context() as patch:
        patch.setattr(helper, "call", lambda *request: pytest.fail("it compiled a second time"))
        patch.setattr(hooks.PyCodeCache, "modules", [])
        patch.setattr(hooks.PyCodeCache, "modules_no_attr", {})
        trace = torch_nb(f"%%bench --text {cell}").trace
        loaded = [Path(module.__file__).read_text() for module in hooks.PyCodeCache.modules]
    generated = [kernel for kernel in trace.kernels if kernel.language == "cpp"]
    assert {kernel.backward for kernel in generated} == {False, True}
    assert len(loaded) == 4  # two graphs, each forward and backward
    for kernel in generated:
        shown = "\n".join(code_lines(kernel.text.replace(kernel.name, "kernel")))
        assert any(shown in "\n".join(code_lines(text)) for text in loaded)
        assert kernel.lines == (2,)
    assert all(trace.times.kernels)

    inspected = torch_nb(f"%%kernels -t cpu --text {cell}")
    # A bench doesn't list eager work, such as the ones that `backward()` starts from.
    assert [(k.name, k.text, k.links) for k in trace.kernels] == [
        (k.name, k.text, k.links) for k in inspected.kernels if not k.eager
    ]
    assert trace.flops == inspected.flops
    assert [k.text for k in trace.on("metal").kernels] == [
        k.text for k in inspected.on("metal").kernels if not k.eager
    ]


def test_a_bench_shows_the_code_of_options_that_need_a_real_compilation(torch_nb):
    torch_nb("model = nn.Linear(4, 8).eval()")
    with hooks.inductor_config.patch(freezing=True), torch.no_grad():
        bench = torch_nb("%%bench --text\nmodel(w).relu()")
    assert "_frozen_param" in bench.trace.stages["wrapper"].text
    assert not [finding for finding in bench.trace.findings if "freezing" in finding.message]


def steps_of_a_build(package, target):
    from kernelext.backends.torch.helper.generate import Build

    seen = []

    def observe(name, product):
        graph = getattr(product, "graph", None)
        found = re.findall(r"aten\.(\w+)", str(graph)) if graph else product.kernels[0].language
        seen.append((name, found))

    Build(package, target, True, on_step=observe).run()
    return seen


def test_each_step_of_lowering_can_be_observed(torch_nb):
    recipe = torch_nb("%trace -t metal --grad --text x.sin()")._recipe
    request = (recipe._graphs[0].package, recipe.target)
    assert helper.call("backends.torch.test_torch_executable:steps_of_a_build", *request) == [
        ("dynamo", []),
        *(("aten", ["sin"]), ("code", "metal")),
        *(("aten", ["cos", "mul"]), ("code", "metal")),
    ]


def test_our_own_tracing_never_makes_a_later_trace_search_all_objects(torch_nb, monkeypatch):
    torch.compiler.reset()
    torch_nb(STEP)
    first = torch_nb("%fx --text loss_of(w)")
    monkeypatch.setattr("gc.get_objects", lambda: pytest.fail("it searched"))
    assert torch_nb("%fx --text loss_of(w)").stages["fx"].text == first.stages["fx"].text
