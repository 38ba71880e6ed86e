"""`%%lazy`, against the back end's own counters and hashes with nothing watching."""

import pytest
import torch
from IPython.core.error import UsageError
from torch._C import _lazy

from kernelext import Unavailable
from kernelext.backends.torch import devices as torch_devices

pytestmark = pytest.mark.torch_release

CELL = """%%lazy
y = x * 2 + x
z = torch.zeros(2, 2).view(4) + y.erf()
if z.sum() > 0:
    z = z[1:]
z.max(0)
"""


def counters(run):
    torch_devices.device("lazy")

    def read():
        return {name: _lazy._counter_value(name) for name in _lazy._counter_names()}

    before = read()
    run()
    return {k: n - before.get(k, 0) for k, n in read().items() if n > before.get(k, 0)}


def kinds(trace, kind):
    return [(f.line, f.message.split()[0]) for f in trace.findings if f.kind == kind]


def test_graphs_are_cut_at_fallbacks_and_values(torch_nb):
    trace = torch_nb(CELL)
    assert (trace.framework, trace.target, trace.inputs) == ("torch", "lazy", ("x",))
    assert list(trace.stages) == ["lazy", "torchscript"]
    stage = trace.stages["lazy"]
    assert [(graph.line, graph.reused) for graph in stage.graphs] == [
        (3, True),
        (4, True),
        (None, True),
    ]
    assert kinds(trace, "fallback") == [(3, "aten::erf")]
    assert kinds(trace, "graph_break") == [(4, "The")]
    assert "reuses all 3 graphs" in trace.findings[-1].message
    group = "graph 1, cut at line 3: erf runs eagerly"
    first = [(n.op, n.lines, n.shapes, n.dtypes) for n in stage.nodes if n.group == (group,)]
    assert first == [(op, (2,), ((4,),), ("float32",)) for op in ("aten::mul", "aten::add")]
    assert stage.nodes[-1].dtypes == ("float32", "int64")
    assert {"x", "from eager erf"} <= {node.name for node in stage.terminals}
    for each in trace.stages.values():
        lines = each.text.split("\n")
        assert [
            n for n in range(1, 7) if any("::max" in lines[i - 1] for i in each.lines_for(n))
        ] == [6]
        assert stage.graphs[0].hash in each.text
    assert "graph(%p0 : Tensor" in trace.stages["torchscript"].text
    with pytest.raises(Unavailable, match="use %%kernels"):
        trace.kernels  # noqa: B018


def test_the_graph_is_the_one_that_torch_builds_unwatched(torch_nb):
    torch_nb(
        "def f(x, w): return (torch.zeros(2, 2, device=x.device).view(4) + x @ w).softmax(0) * 3"
    )
    (graph,) = torch_nb("%lazy f(x, w)").stages["lazy"].graphs
    x, w = (torch_nb[name].to("lazy") for name in "xw")
    assert _lazy._get_graph_hash([torch_nb["f"](x, w)]).hex() == graph.hash


def test_a_transformer_layer_names_what_falls_back(torch_nb):
    torch_nb(
        "layer = nn.TransformerEncoderLayer(8, 2, 16, activation='gelu'); s = torch.randn(5, 3, 8)"
    )
    trace = torch_nb("%%lazy\nh = layer(s)\nloss = h.square().mean()\nloss.backward()")
    assert all(p.grad is None and p.is_cpu for p in torch_nb["layer"].parameters())
    layer, tokens = torch_nb["layer"].to("lazy"), torch_nb["s"].to("lazy")
    torch._lazy.mark_step()

    def step():
        layer(tokens).square().mean().backward()
        torch._lazy.mark_step()

    counted = counters(step)
    named = kinds(trace, "fallback")
    assert {name for _, name in named} == {name for name in counted if name.startswith("aten::")}
    assert {line for line, _ in named} == {2}
    stage = trace.stages["lazy"]
    assert len(stage.graphs) == counted.get("CachedCompile", 0) + counted.get("UncachedCompile", 0)
    assert {node.lines for node in stage.nodes if node.op == "aten::gelu_backward"} == {(2,)}
    assert any(node.backward and node.group[-2:] == ("layer", "linear1") for node in stage.nodes)
    assert "layer.linear1.weight" in trace.inputs
    assert "A third compiles nothing" in trace.findings[-1].message


def test_a_fallback_in_the_backward_pass_is_at_its_forward_line(torch_nb):
    trace = torch_nb("%%lazy --grad\ny = x.cos()\ny * 2")
    (finding,) = [f for f in trace.findings if f.kind == "fallback"]
    assert finding.line == 2
    assert finding.message.startswith("aten::sin falls back to eager in the backward pass,")


def test_a_cut_in_a_helper_names_the_helpers_line(torch_nb):
    torch_nb("def read(t):\n    s = t.sum()\n    return s.item()")
    trace = torch_nb("%%lazy\nn = read(x)\nprint(x * n)\nx + 1")
    number, tensor = (f for f in trace.findings if f.kind == "graph_break")
    assert (number.line, number.place.line, tensor.line, tensor.place) == (2, 3, 3, None)
    assert "`.item()`" in number.message and "`print`" in tensor.message
    first, *_, last = trace.stages["lazy"].graphs
    assert (first.line, first.frame[1], last.frame) == (2, 3, None)
    assert first.frame[0] == trace.sources[number.place.source].label


def test_a_second_step_that_compiles_again(torch_nb, capsys):
    torch_nb("n = 1")
    for _ in range(2):  # the second time, the cache has both graphs
        trace = torch_nb("%%lazy\nn += 1\nprint('step')\nx[:n] * 2")
        assert [finding.kind for finding in trace.findings] == ["recompile"]
        assert "So does a third" in trace.findings[0].message
        assert capsys.readouterr().out.split("\n").count("step") == 1
    assert torch_nb["n"] == 1


def test_a_training_step_changes_nothing(torch_nb):
    torch_nb(
        "model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()); opt = torch.optim.Adam(model.parameters())"
    )
    step = "opt.zero_grad(); model(w).sum().backward(); opt.step(); x.add_(1)"
    torch_nb(step)

    def state():
        found = [
            torch_nb["model"].state_dict(),
            torch_nb["opt"].state_dict()["state"],
            torch_nb["x"],
        ]
        return torch.utils._pytree.tree_map(torch.clone, [*found, torch.get_rng_state()])

    before = state()
    trace = torch_nb(f"%%lazy\n{step}\ntorch._lazy.mark_step()\nx * 2")
    assert (3, "The") in kinds(trace, "graph_break")
    with pytest.raises(ZeroDivisionError):
        torch_nb(f"%%lazy\n{step}\n1 / 0")
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert torch.ones(2, device="lazy").cpu().tolist() == [1, 1]


def test_ir_that_was_pending_is_shown_and_stays_pending(torch_nb):
    torch_devices.device("lazy")
    torch_nb("lazy = x.to('lazy'); y = lazy * 2 + lazy")
    assert "aten::mul" in torch_nb("%lazy y.relu()").stages["lazy"].text
    assert "aten::mul" in _lazy._get_tensors_text([torch_nb["y"]])


def test_transformations_and_the_python_function(torch_nb):
    torch_nb("import kernelext\ndef f(w, x):\n    h = (w @ x).tanh()\n    return h.exp()")
    stage = torch_nb("kernelext.lazy(f, w, x, grad=True, vmap='w')").stages["lazy"]
    found = {(node.op, node.lines, node.backward, node.shapes) for node in stage.nodes}
    assert ("aten::tanh_backward", (3,), True, ((4,),)) in found
    assert ("aten::exp", (4,), False, ((4,),)) in found


def test_bad_input(torch_nb):
    torch_nb("import jax; j = jax.numpy.ones(2); ghost = torch.ones(2, device='meta'); items = [1]")
    for cell, message in {
        "%lazy j * 2": "is JAX, not PyTorch",
        "%lazy ghost * 2": "meta tensor",
        "%lazy -t cpu x * 2": "Unknown flag",
        "%lazy x + x.cpu()": "Line 1: torch's lazy device can't run this",
        "%lazy --grad x > 0": "no floating-point output",
    }.items():
        with pytest.raises(UsageError, match=message):
            torch_nb(cell)
    assert [f.kind for f in torch_nb("%lazy x.shape").findings] == ["no_outputs"]
    (finding,) = torch_nb("%lazy x * items.pop()").findings
    assert (finding.kind, torch_nb["items"]) == ("incomplete", [1])


def test_printing_and_splitting(torch_nb):
    trace = torch_nb("%%lazy\ny = x * 2\nprint(y)\na, b = (y + 1).split(2)\n(a * b).half()")
    assert kinds(trace, "graph_break") == [(3, "The")]
    assert kinds(trace, "approximate") == [(4, "torch")]
    assert [node.lines for node in trace.stages["lazy"].nodes[-2:]] == [(5,), (5,)]
