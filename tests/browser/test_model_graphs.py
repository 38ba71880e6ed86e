"""A model's graph in real JupyterLab: how it opens, scrolls, follows a pin and is searched."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

# Like a language model, it makes positions and a mask before its layers.
SETUP = """%load_ext kernelext
import jax, jax.numpy as jnp, numpy as np
class Dense:
    def __init__(self):
        self.weight = np.ones((8, 8), "float32")
    def __call__(self, x):
        return x @ self.weight
class Mixer:
    def __init__(self):
        self.up, self.down = Dense(), Dense()
    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))
class Block:
    def __init__(self):
        self.gate, self.mixer = Dense(), Mixer()
    def __call__(self, x):
        x = x + jnp.tanh(self.gate(x))
        return x + self.mixer(x)
class Net:
    def __init__(self):
        self.blocks = [Block() for _ in range(6)]
    def __call__(self, x):
        steps = jnp.arange(8.0)
        waves = jnp.cos(steps)
        mask = waves > 0
        x = x * mask
        x = jnp.sqrt(x)
        for block in self.blocks:
            x = block(x)
        return x
network, rows = Net(), jnp.ones((8, 8))"""
SMALL = "%%jaxpr\na = jnp.sin(rows)\nb = jnp.tanh(a)\nb.sum()"
TIMES = "\u00d7"


@pytest.fixture(scope="module", autouse=True)
def model(session_lab):
    session_lab.run(SETUP)


def box(explorer, title):
    titles = explorer.page.locator(".kx-box-title").get_by_text(title, exact=True)
    return explorer.locator(".kx-box:visible", has=titles)


def tab(explorer, name):
    explorer.get_by_role("tab", name=name, exact=True).click()


def layer(explorer):
    return explorer.locator('.kx-frame[data-kind="repeat"]:visible')


def assert_shows_a_layer(explorer):
    expect(layer(explorer)).to_have_count(1)
    inner, pane, switch = (
        each.bounding_box()
        for each in (
            layer(explorer),
            explorer.locator(".kx-viewport:visible"),
            explorer.locator(".kx-switch:visible"),
        )
    )
    assert switch["y"] + switch["height"] <= pane["y"] <= inner["y"]
    assert inner["y"] + inner["height"] <= pane["y"] + pane["height"]
    assert inner["height"] > pane["height"] / 3


def test_a_model_opens_on_a_layer_and_a_pin_or_a_module_opens_the_rest(lab):
    explorer = lab.explore("%%trace\nnetwork(rows)")
    assert_shows_a_layer(explorer)
    expect(box(explorer, "cos")).to_have_count(0)
    explorer.locator(".kx-box", has_text="before block").click()
    box(explorer, "cos").click()

    tab(explorer, "hlo")
    expect(box(explorer, "cosine")).to_have_class(re.compile("kx-pinned"))
    explorer.get_by_role("button", name="Clear").click()
    tab(explorer, "By kernel")
    assert_shows_a_layer(explorer)

    tab(explorer, "modules")
    explorer.locator(".kx-column").get_by_text("mixer", exact=True).filter(visible=True).click()
    tab(explorer, "jaxpr")
    expect(layer(explorer).locator(".kx-times")).to_have_text([f"{TIMES}6"])  # and not "parallel"
    ends = explorer.locator(
        ".kx-terminal:visible .kx-box-title", has_text=re.compile("^(from|to) ")
    )
    expect(ends).to_have_text([re.compile("from .*add"), re.compile("to .*add")])
    tab(explorer, "By kernel")
    expect(box(explorer, "from the rest").first).to_be_visible()
    expect(layer(explorer)).to_have_count(1)


def test_the_wheel_pans_only_to_the_edge_of_a_clicked_graph(lab):
    explorer = lab.explore(SMALL)
    viewport = explorer.locator(".kx-viewport")
    is_notebooks = "e => e.dispatchEvent(new WheelEvent('wheel', {deltaY: 9000, cancelable: true}))"
    box(explorer, "sin").click()
    assert viewport.evaluate(is_notebooks)

    for _ in range(3):
        explorer.get_by_role("button", name="Zoom in").click()
    hint = "e => getComputedStyle(e, '::before').content"
    assert "Fit" in explorer.locator(".kx-zoom").evaluate(hint)
    assert viewport.evaluate(is_notebooks)  # the button has the focus
    viewport.focus()
    assert not viewport.evaluate(is_notebooks)
    assert viewport.evaluate(is_notebooks)
    pane, last = viewport.bounding_box(), box(explorer, "result").bounding_box()
    assert pane["y"] < last["y"] < pane["y"] + pane["height"]


def test_details_are_in_plain_words(lab):
    explorer = lab.explore("%%jaxpr\njax.lax.cond(rows[0, 0] > 0, lambda a: a * 3, jnp.cos, rows)")
    expect(box(explorer, "mul")).to_contain_text("if true")
    box(explorer, "mul").click()
    expect(explorer.locator(".kx-status b")).to_have_text("mul")
    expect(explorer.locator(".kx-follow")).to_have_text(["input rows", "cond"])
    expect(explorer.locator(".kx-facts")).to_contain_text("2nd argument3.0")
    box(explorer, "mul").click()
    expect(explorer.locator(".kx-facts")).to_have_count(0)


def test_matches_follow_the_tab_and_the_target(lab):
    explorer = lab.explore(SMALL)
    explorer.get_by_role("searchbox").fill("tanh")
    chosen = explorer.locator('.kx-search-stages [aria-pressed="true"]')
    expect(chosen).to_have_text("jaxpr 1")
    tab(explorer, "stablehlo")
    expect(chosen).to_have_text("stablehlo 1")
    tab(explorer, "jaxpr")
    expect(chosen).to_have_text("jaxpr 1")

    explorer.get_by_role("combobox", name="Target", exact=True).select_option("h100")
    expect(explorer.locator(".kx-search-stages button")).to_have_text(["jaxpr 1"])
    explorer.locator(".kx-search-hit").click()
    expect(box(explorer, "tanh")).to_have_class(re.compile("kx-pinned"))


def test_search_takes_the_names_that_code_uses(lab):
    lab.run(
        """import torch, torch.nn.functional as F
class Scores(torch.nn.Module):
    def forward(self, u):
        return F.softmax(F.layer_norm(u, (8,)), -1)
stack, u = torch.nn.Sequential(torch.nn.LayerNorm(8), Scores(), torch.nn.GELU()), torch.ones(8)"""
    )
    titles = ".kx-search-hit > :first-child"
    explorer = lab.explore("%%fx\nstack(u)")
    for query, found in {
        "LayerNorm": ["layer_norm", "layer_norm"],
        "F.softmax": ["softmax"],
        "Scores": ["layer_norm", "softmax"],
        "torch.nn.GELU": ["gelu"],
    }.items():
        explorer.get_by_role("searchbox").fill(query)
        expect(explorer.locator(titles)).to_have_text(found)

    explorer = lab.explore("%%jaxpr\nMixer()(rows)")
    explorer.get_by_role("searchbox").fill("jax.nn.gelu")
    expect(explorer.locator(".kx-search-within")).to_contain_text(["jax.nn.gelu(self.up(x))"])
    found = explorer.locator(titles).all_inner_texts()
    assert "tanh" in found
    assert "dot_general" not in found
