"""An operator's page, the index and completion, in real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


@pytest.fixture
def lab(lab):
    lab.run("%load_ext kernelext\nimport jax.numpy as jnp\nx = jnp.ones((4, 4))")
    return lab


def choose(widget, tab):
    widget.locator(".kx-op-tabs").get_by_role("tab", name=tab).first.click()
    return widget.locator(".kx-op-body > .kx-deck > :visible")


def test_a_page_shows_rules_and_computes_stages_on_demand(lab):
    page = lab.explore("%op igamma_grad_a")
    expect(page.locator(".kx-op-overview")).to_contain_text("lax.igamma_grad_a(x, y)")
    expect(choose(page, "batching")).to_contain_text("def broadcast_batcher")
    expect(choose(page, "transpose")).to_contain_text("igamma_grad_a has no transpose rule")
    expect(choose(page, "vmap")).to_contain_text("f32[3,4,4] = igamma_grad_a")
    expect(choose(page, "vjp")).to_contain_text("JAX has no vjp of this call")


def test_the_index_is_searched_and_opens_pages_and_overloads(lab):
    index = lab.explore("%op")
    box, first = index.get_by_role("searchbox"), index.locator(".kx-op-list code").first
    for typed, name in {
        "layernorm": "aten.layer_norm",
        "torch.cumsum": "aten.cumsum",
        "aten::add": "aten.add",
        "sofmax": "aten.softmax",
    }.items():
        box.fill(typed)
        expect(first).to_have_text(name)
    expect(index.locator(".kx-op-header")).to_contain_text("No match, but")
    index.get_by_role("tab", name="JAX").click()
    box.fill("matmul")
    expect(first).to_have_text("dot_general")
    box.fill("cumprod")
    box.press("Enter")
    expect(choose(index, "JVP").locator(".kx-row").nth(1)).to_contain_text("_cumulative_jvp_rule(")
    index.get_by_role("tab", name="PyTorch").click()
    box.fill("tanh")
    expect(first).to_have_text("aten.tanh")
    lab.page.keyboard.press("Enter")
    expect(index.locator(".kx-op-header b")).to_have_text("aten.tanh.default")
    expect(index.locator(".kx-op-doc")).to_contain_text("outᵢ = tanh(inputᵢ)")
    expect(choose(index, "backward")).to_contain_text("self: tanh_backward(grad, result)")
    choose(index, "overview")
    expect(index.locator(".kx-op-lowered")).to_be_visible()
    expect(choose(index, "lazy_ir")).to_contain_text("class Tanh : public TsNode")
    choose(index, "overview").get_by_role("button", name="out", exact=True).click()
    expect(index.locator(".kx-op-header b")).to_have_text("aten.tanh.out")


def test_a_node_of_the_explorer_opens_its_page(lab):
    explorer = lab.explore("%jaxpr jnp.tanh(x)")
    explorer.locator(".kx-box", has_text="tanh").first.click()
    explorer.get_by_role("button", name="Operator page").click()
    expect(explorer.locator(".kx-op-header b")).to_have_text("tanh")
    expect(choose(explorer, "stablehlo")).to_contain_text("stablehlo.tanh")
    explorer.get_by_role("button", name="Close this page").click()
    expect(explorer.locator(".kx-op")).to_have_count(0)


def test_the_users_text_stays_text_and_the_static_view_outlives_the_widget(lab):
    lab.run(
        "from jax.extend.core import Primitive\nodd_p = Primitive('odd')\n"
        "@odd_p.def_impl\ndef odd(x):\n    'Is `<img src=x>` odd?'"
    )
    cell = lab.run("%op odd")
    expect(cell.locator(".kx-op-doc")).to_contain_text("Is <img src=x> odd?")
    expect(cell.locator(".kx-static")).to_be_hidden()
    lab.run("import kernelext.views.live\nkernelext.views.live.close_all()")
    expect(cell.locator(".kx-static")).to_be_visible()
    expect(cell.locator(".kx-static")).to_contain_text("Is <img src=x> odd?")
    expect(cell.locator("img")).to_have_count(0)


def test_tab_completes_a_name(lab):
    editor = lab.run("").locator(".cm-content")
    editor.click()
    lab.page.keyboard.type("%op aten._softmax_backward_d")
    lab.page.keyboard.press("Tab")
    expect(lab.page.locator(".jp-Completer-item")).to_have_count(1)
    lab.page.keyboard.press("Enter")
    expect(editor).to_have_text("%op aten._softmax_backward_data")
