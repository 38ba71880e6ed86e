"""A loaded trace holds all that the live one had computed, and says why it lacks the rest."""

import re

import pytest

import kernelext
from kernelext import Trace, Unavailable
from kernelext.model.times import Times
from kernelext.views.trace.payload import trace_payload
from kernelext.views.trace.static import static_html


def contents(trace):
    """The model's own objects, which compare by value and by class."""

    def target(each):
        kernels = each.kernels if each.has_kernels else None
        return {
            "about": (each.target, each.target_title, each.attached, each.opens_on),
            "beside": [other.target for other in each.beside],
            "findings": each.findings,
            "stages": (list(each.stages), each.stages.computed),
            "kernels": kernels,
            "their stages": [(list(k.stages), k.stages.computed) for k in kernels or ()],
            "kernel graph": each.has_kernel_graph and each.kernel_graph,
            "costs": each.ready_costs(),
            "times": (each.times, each.heat),
        }

    shared = trace.framework, trace.inputs, trace.sources, trace.origins, trace.targets
    family = {name: target(each) for name, each in trace.reached.items()}
    return {"shared": shared, "sparse": list(trace.layouts), "target": trace.target, **family}


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(trace):
        first, second = tmp_path / "first.json", tmp_path / "second.json"
        computed = {name: set(each.stages.computed) for name, each in trace.reached.items()}
        trace.save(first)
        assert computed == {name: set(each.stages.computed) for name, each in trace.reached.items()}
        loaded = kernelext.load(first)
        assert type(loaded) is Trace and contents(loaded) == contents(trace)
        live = trace_payload(trace)
        for kernel in (k for column in live.columns for k in column.kernels or ()):
            kernel.is_editable = False  # writing its cells needs the graph, which no file holds
        assert trace_payload(loaded) == live
        assert static_html(loaded) == static_html(trace)
        loaded.save(second)
        assert second.read_bytes() == first.read_bytes()
        return loaded

    return reloaded


def test_only_the_first_stage(either_nb, reloaded):
    trace = either_nb("%%trace\ny = x @ w\nxp.tanh(y)")
    loaded = reloaded(trace)
    first, second, *_ = trace.stages
    assert repr(loaded) == repr(trace)
    assert loaded.stages[first].lines_for(3) == trace.stages[first].lines_for(3) != []
    for missing, how in [
        (lambda: loaded.stages[second], f"t.on('cpu').stages['{second}']"),
        (lambda: loaded.kernels, "t.on('cpu').kernels"),
        (lambda: loaded.kernel_graph, "t.on('cpu').kernel_graph"),
        (lambda: loaded.on("h100"), "t.on('h100').kernels"),
    ]:
        how = how.replace("cpu", trace.target)
        with pytest.raises(Unavailable, match=f"when this file was saved.*{re.escape(how)}"):
            missing()
    assert loaded.findings == trace.findings


def test_saving_compiles_nothing(either_nb, reloaded, monkeypatch):
    trace = either_nb("%%trace\nx @ w")
    for name in ("stage", "kernels", "kernel_graph"):
        monkeypatch.setattr(trace._recipe, name, lambda *_: pytest.fail("it compiled"))
    loaded = reloaded(trace)
    if trace.framework == "jax":
        assert loaded.flops == 2 * 4 * 4
    else:
        with pytest.raises(Unavailable, match="costs for .* weren't computed"):
            loaded.flops  # noqa: B018


def test_every_stage_of_a_gradient(either_nb, reloaded):
    either_nb("def act(v):\n    return xp.tanh(v) * v")
    trace = either_nb("%%kernels --grad -t cpu\ny = x @ w\nact(y)")
    for stages in (trace.stages, *(kernel.stages for kernel in trace.kernels)):
        assert all(stage.text for stage in stages.values())
    assert trace.kernel_graph.nodes
    trace.times = Times(tuple(0.1 * n for n, _ in enumerate(trace.kernels, 1)), 0.25)
    loaded = reloaded(trace)
    assert loaded.saved == trace.saved != ()
    assert loaded.flops == trace.flops > 0
    assert loaded.heat == trace.heat != {}


@pytest.mark.triton
def test_other_targets(torch_nb, reloaded):
    trace = torch_nb("%%kernels -t metal -t h100\n(x * 2).sum()")
    resources = trace.on("h100").kernels[0].resources
    trace.on("t4")
    loaded = reloaded(trace)
    assert loaded.beside == (loaded.on("h100"),) and loaded.on("t4").on("metal") is loaded
    kernel = loaded.on("h100").kernels[0]
    assert kernel.resources == resources and resources.registers
    with pytest.raises(Unavailable, match=re.escape("t.on('h100').kernels[0].stages['ptx']")):
        kernel.stages["ptx"]
    assert reloaded(trace.on("h100")).on("metal").has_kernels


def test_why_there_were_no_kernels(torch_nb, reloaded):
    loaded = reloaded(torch_nb("%%kernels -t tpu\nx + 1"))
    with pytest.raises(Unavailable, match="Inductor has no TPU back end"):
        loaded.kernels  # noqa: B018
    assert [finding.kind for finding in loaded.findings] == ["unavailable"]


def test_refs_and_a_loop_of_unknown_length(jax_nb, reloaded):
    trace = jax_nb(
        """
        %%trace
        r = jax.new_ref(x)
        r[1:3] += 1
        lax.while_loop(lambda v: v.sum() < 99, lambda v: v * 2, r[...])
        """
    )
    assert trace.stages["discharged"].nodes
    nodes = reloaded(trace).stages["jaxpr"].nodes
    assert [node.runs for node in nodes if node.op == "mul"] == [None]
    assert any(node.after for node in nodes)


def test_collectives(jax_nb, reloaded):
    jax_nb(
        """
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("d",))
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
        """
    )
    trace = jax_nb("%%trace -t cpu\nx.sum()")
    assert [each.kind for each in trace.collectives] == ["all-reduce"]
    assert reloaded(trace).collectives == trace.collectives


def test_a_sparse_input_keeps_its_format_but_not_its_values(jax_nb, reloaded):
    jax_nb("from jax.experimental import sparse\na = sparse.BCOO.fromdense(w)")
    loaded = reloaded(jax_nb("%%trace\na @ x"))
    assert any("BCOO" in (node.layout or "") for node in loaded.stages["jaxpr"].terminals)
    with pytest.raises(Unavailable, match="holds no array's values"):
        loaded.layouts["a"]


def test_lazy_graphs(torch_nb, reloaded):
    trace = torch_nb("%%lazy\ny = x * 2\nn = y.sum().item()\ny + n")
    assert trace.stages["torchscript"].text
    assert [graph.line for graph in reloaded(trace).stages["lazy"].graphs] == [3, None]


def test_graph_breaks(torch_nb, reloaded):
    trace = torch_nb("%%trace\ny = x * 2\ntorch._dynamo.graph_break()\ny @ w")
    assert trace.stages["aten"].nodes
    loaded = reloaded(trace)
    assert [(f.kind, f.line) for f in loaded.findings] == [("graph_break", 3)]
    assert loaded.flops == 4 + 2 * 4 * 4


def test_recompiles_load_as_their_findings(jax_nb, tmp_path):
    jax_nb("%%recompiles -o r\nf = jax.jit(lambda v: v + 1)\nf(x)\nf(w)")
    jax_nb["r"].save(tmp_path / "r.json")
    findings = kernelext.load(tmp_path / "r.json").findings
    assert [(f.kind, f.line) for f in findings] == [("recompile", 4)]
