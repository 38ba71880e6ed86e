"""What the views make of a model's hierarchy, on real traces."""

import gzip
import json
import re

import jax
import pytest
import traitlets
import workloads
from made_up import make_trace

import kernelext
from kernelext.views.messages import pack
from kernelext.views.trace import payload
from kernelext.views.trace.outline import outline
from kernelext.views.trace.regroup import regrouped
from kernelext.views.trace.static import static_html


@pytest.fixture(scope="module")
def gradient():
    loss, params, x = workloads.jax_transformer(layers=3, width=16)
    return kernelext.trace(jax.grad(loss), params, x)


def layer_of(node):
    return next((name for name in node.group if name.startswith("block")), None)


def test_a_backward_layer_is_named_after_the_forward_one_that_it_undoes(gradient):
    stage = gradient.stages["jaxpr"]
    weights = {end.id: end.name for end in stage.terminals if "w2" in end.name}
    readers = {
        (weights[edge.node], layer_of(node), node.backward)
        for node in stage.nodes
        for edge in node.inputs
        if edge.node in weights
    }
    assert len(readers) == 6
    for weight, layer, _ in readers:
        assert layer == ["block", "block #2", "block #3"][int(re.search(r"\[(\d)\]", weight)[1])]


def dense(w, x):
    h = x @ w
    return jax.nn.gelu(h)  # whose products are all alike


@pytest.mark.parametrize("layer", [dense, jax.jit(dense), jax.checkpoint(dense)])
def test_a_training_step_has_a_backward_layer_for_each_weight_and_then_its_update(layer):
    def loss(ws, x):
        for w in ws:
            x = layer(w, x)
        return x.sum()

    def step(ws, x):
        return [w - g for w, g in zip(ws, jax.grad(loss)(ws, x), strict=True)]

    ws = [jax.numpy.ones((4, 4)) for _ in range(4)]
    stage = kernelext.trace(step, ws, ws[0] + 1).stages["jaxpr"]
    nodes = {node.id: node for node in stage.nodes}
    updates = stage.nodes[-4:]
    assert {node.group for node in updates} == {("step, continued",)}
    makers = [nodes[update.inputs[1].node] for update in updates]
    layers = [(*maker.group, maker.opens)[3] for maker in makers]
    assert layers == [layers[0], *(f"{layers[0]} #{n}" for n in (2, 3, 4))]
    assert {n.group[3] for n in stage.nodes if n.backward and n.group[3:]} == set(layers)


def test_a_write_through_a_view_comes_before_later_reads():
    torch = pytest.importorskip("torch")

    def doubled(x):
        a = x.clone()
        a[0].add_(1)
        return a * 2 + x

    nodes = kernelext.trace(doubled, torch.ones(2, 2)).stages["fx"].nodes
    ops = {node.id: node.op for node in nodes}
    assert {n.op: [ops[i] for i in n.after] for n in nodes if n.after} == {"mul": ["add_"]}


def test_the_outline_folds_only_what_is_alike():
    def stage(x):
        for _ in range(10):
            x = jax.lax.sin(x)
        return x[1:]

    def shrinking(x):
        return stage(stage(stage(stage(stage(stage(x))))))

    rows = outline(kernelext.trace(shrinking, jax.numpy.ones(9)).stages["jaxpr"])
    assert sum("stage" in row for row in rows) == 6


def test_hlo_is_sorted_into_the_users_layers(gradient):
    hlo = gradient.stages["hlo"]
    moved = regrouped(hlo, gradient.stages["jaxpr"])
    layers = {o.id: layer_of(node) for node in gradient.stages["jaxpr"].nodes for o in node.origins}
    products = [node for node in moved.nodes if node.op == "dot"]
    assert {layer_of(node) for node in products} == {"block", "block #2", "block #3"}
    assert all(layer_of(n) in {layers[o.id] for o in n.origins} for n in products if n.origins)
    homes = {node.opens: node.group for node in moved.nodes if node.opens}
    for before, after in zip(hlo.nodes, moved.nodes, strict=True):
        if before.group:  # a fusion's body stays with it
            assert after.group == (*homes[before.group[0]], *before.group)


def test_the_static_view_outlines_a_large_graph(gradient):
    nodes = gradient.stages["jaxpr"].nodes
    rows = [" ".join(row.split()) for row in outline(gradient.stages["jaxpr"])]
    for backward in False, True:
        size = sum(n.backward == backward and layer_of(n) == "block #2" for n in nodes)
        assert f"block \u00d73 {size} ops each" in rows
    assert "block \u00d73" in static_html(gradient)
    assert "structure" not in static_html(make_trace())


def test_the_outline_keeps_markup_as_text():
    def chain(x):
        with jax.named_scope("<img>"):
            for _ in range(70):
                x = jax.lax.sin(x)
        return x

    html = static_html(kernelext.trace(chain, 1.0))
    assert re.search("&lt;img&gt; +70 ops", html)
    assert "<img" not in html


def test_a_graph_past_the_limit_is_sent_as_text_alone(monkeypatch):
    monkeypatch.setattr(payload, "MOST_NODES", 1)
    graph = json.loads(gzip.decompress(pack(payload.trace_payload(make_trace()))))["graph"]
    assert graph["refused"].startswith("2 operations are too many to draw: the limit is 1.")
    assert (graph["nodes"], graph["links"]) == ([], {"1": [0], "2": [1]})


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"lines": [99]}, "no line 99"),
        ({"origins": [2]}, "no origin 2"),
        ({"origins": ["0"]}, "no origin '0'"),
        ({"lines": 2}, "a list of 'lines'"),
        ({"op": "sin"}, "a list of 'lines'"),
    ],
)
def test_what_cant_be_selected_is_refused(selection, message):
    view = make_trace().widget()
    view.selection = {"lines": [2]}
    with pytest.raises(traitlets.TraitError, match=message):
        view.selection = selection
    assert view.selection == {"lines": [2]}
    view.close()
