"""Finding one's way in a model: folding, search, the keyboard and the panes, in real JupyterLab."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SETUP = f"""%load_ext kernelext
import random, runpy, jax, jax.numpy as jnp
workloads = runpy.run_path({str(Path(__file__).parents[1] / "workloads.py")!r})
loss, params, x = workloads["jax_transformer"](width=16)"""
GRADIENT = "%%jaxpr -o t\njax.grad(loss)(params, x)"
SMALL = "%%jaxpr -o t\na = jnp.sin(x)\nb = jnp.exp(a)\njnp.cos(b)"
TIMES = "\u00d7"


@pytest.fixture(scope="module", autouse=True)
def model(session_lab):
    session_lab.run(SETUP)


def box(explorer, title):
    titles = explorer.page.locator(".kx-box-title").get_by_text(title, exact=True)
    return explorer.locator(".kx-box:visible", has=titles)


def output(lab, code):
    return lab.run(code).locator(".jp-OutputArea")


def test_a_gradient_opens_on_one_layer_of_each_pass(lab):
    explorer = lab.explore(GRADIENT)
    layers = explorer.locator('.kx-frame[data-kind="repeat"]')
    expect(layers.locator("> :first-child")).to_have_text([f"block{TIMES}12"] * 2)
    expect(layers.locator(".kx-stepper > span")).to_have_text(["#2"] * 2)
    assert explorer.locator(".kx-box").count() <= 40
    expect(box(explorer, "scores")).to_have_count(2)
    expect(explorer.locator(".kx-terminal .kx-box-title")).to_have_text(["x"])  # and no weight

    forward, backward, viewport = (
        explorer.locator(selector).bounding_box()
        for selector in ('[data-kind="forward"]', '[data-kind="backward"]', ".kx-viewport")
    )
    assert viewport["x"] <= forward["x"] < forward["x"] + forward["width"] < backward["x"]
    assert backward["x"] + backward["width"] <= viewport["x"] + viewport["width"]
    assert forward["y"] + forward["height"] <= viewport["y"] + viewport["height"]

    layers.first.get_by_role("button", name="Next block").click()
    expect(layers.locator(".kx-stepper > span")).to_have_text(["#3", "#2"])
    layers.first.get_by_role("button", name="Show every block").click()
    expect(box(explorer, "block #12")).to_be_attached()


def test_torch_layers_fold_and_their_parameters_are_tucked_in(lab):
    lab.run(
        """import torch
from torch import nn
def block(width):
    return nn.Sequential(*[m for _ in "1234" for m in (nn.Linear(width, width), nn.ReLU())])
net, u = nn.Sequential(*[block(8) for _ in range(12)]), torch.ones(2, 8)"""
    )
    explorer = lab.explore("%%fx\nnet(u)")
    expect(explorer.locator(".kx-times")).to_have_text([f"{TIMES}12"])
    expect(explorer.locator(".kx-box", has_text="weight, bias")).to_have_count(4)
    expect(explorer.locator(".kx-terminal")).to_have_count(2)
    for query, hits in ("net.3.0 linear", 1), ("relu torch.float32 torch.Size([2, 8])", 48):
        explorer.get_by_role("searchbox").fill(query)
        expect(explorer.locator(".kx-search-stages button")).to_have_text([f"fx {hits}"])


def test_plain_torch_functions_are_groups_and_side_by_side_repeats_say_so(lab):
    lab.run(
        """import torch
def norm2(v):
    m = v - v.mean()
    return m / (m.var() + 1).sqrt()
def expert(v):
    h = norm2(v).relu()
    return norm2(h).exp()
def backward(v):
    return v.sin().cos()
u = torch.ones(8)"""
    )
    explorer = lab.explore("%%fx\nbackward(torch.stack([expert(u) for _ in range(6)]))")
    repeat = explorer.locator('.kx-frame[data-kind="repeat"] > :first-child')
    expect(repeat).to_have_text([f"expert{TIMES}6 parallel"])
    expect(explorer).to_contain_text("norm2 #2")
    expect(explorer.locator('[data-kind="backward"]')).to_have_count(0)  # it is no gradient


def test_an_arrow_from_a_layer_that_is_not_shown_is_dotted(lab):
    lab.run("def layer2(a):\n    b = jax.nn.gelu(a)\n    return jax.nn.gelu(b)")
    explorer = lab.explore("%%jaxpr\na = x\nfor _ in range(6):\n    a = layer2(a)\na")
    repeat = explorer.locator('.kx-frame[data-kind="repeat"] > :first-child')
    expect(repeat).to_have_text([f"layer2{TIMES}6"])
    expect(explorer.locator(".kx-borrowed")).to_have_count(1)  # to the result


def test_layers_that_differ_are_not_called_a_repeat(lab):
    lab.run("def layer(a, n):\n    for _ in range(n):\n        a = jnp.sin(a)[1:]\n    return a")
    explorer = lab.explore("%%jaxpr\na = x\nfor n in 11, 12, 13:\n    a = layer(a, n)\na")
    expect(explorer.locator(".kx-box").first).to_be_visible()
    expect(explorer.locator(".kx-times")).to_have_count(0)


def test_an_unrolled_loop_is_drawn_once_and_only_visible_lines_are_drawn(lab):
    explorer = lab.explore("%%trace\na = x\nfor _ in range(3000):\n    a = jax.lax.sin(a) + x\na")
    expect(explorer.locator(".kx-status")).to_contain_text("6,000 operations, folded: repeats")
    expect(explorer.locator(".kx-times")).to_have_text([f"{TIMES}3,000"])
    expect(box(explorer, "sin")).to_have_count(1)
    explorer.get_by_role("tab", name="Text").click()
    explorer.locator(".kx-scroller").evaluate("e => e.scrollTop = e.scrollHeight")
    rows = explorer.locator(".kx-sheet .kx-row")
    expect(rows.filter(has_text=re.compile("^6000"))).to_be_visible()
    assert rows.count() < 100


def test_a_flat_graph_is_cut_into_ranges_and_says_so(lab):
    lab.run("steps = random.Random(0).choices([jax.lax.sin, jax.lax.cos, jax.lax.exp], k=2000)")
    explorer = lab.explore("%%trace\na = x\nfor step in steps:\n    a = step(a)\na")
    expect(explorer.locator(".kx-status")).to_contain_text("long runs are cut in program order")
    assert explorer.locator(".kx-box").count() <= 45
    sizes = [
        int(last.replace(",", "")) - int(first.replace(",", "")) + 1
        for first, last in re.findall(r"ops ([\d,]+)\u2013([\d,]+)", explorer.inner_text())
    ]
    assert 1800 < sum(sizes) <= 2000


def test_search_reaches_into_folded_layers_and_other_stages(lab):
    explorer = lab.explore(GRADIENT)
    expect(box(explorer, "scores").first).to_be_visible()
    explorer.locator(".kx-viewport").focus()
    lab.page.keyboard.press("/")
    lab.page.keyboard.insert_text("exp 4x64x64 float32")
    chips = explorer.locator(".kx-search-stages button")
    expect(chips).to_have_text(["jaxpr 12"])
    explorer.locator(".kx-search-hit").nth(4).click()
    expect(box(explorer, "exp")).to_have_class(re.compile("kx-pinned"))
    expect(explorer.locator(".kx-details")).to_contain_text("block #5")
    expect(explorer.locator(".kx-stepper > span").first).to_have_text("#5")

    explorer = lab.explore(SMALL)
    explorer.get_by_role("searchbox").fill("cosine")
    expect(explorer.locator(".kx-search-list")).to_have_text("No match")
    explorer.get_by_role("button", name="Also compute and search").click()
    explorer.get_by_role("button", name="stablehlo 1").click()
    explorer.locator(".kx-search-hit").click()
    expect(explorer.locator(".kx-row.kx-at")).to_contain_text("stablehlo.cosine")


def test_search_takes_markup_and_patterns_as_text(lab):
    explorer = lab.explore("%%jaxpr\nwith jax.named_scope('<img>(+'):\n    y = -x + 1\ny")
    explorer.get_by_role("searchbox").fill("<img>(+")
    expect(explorer.locator(".kx-search-within")).to_have_text(["<img>(+"])
    expect(explorer.locator("img")).to_have_count(0)


def test_a_value_is_followed_by_pointer_and_by_keys(lab):
    explorer = lab.explore(SMALL)
    pinned, focused = (
        explorer.locator(f".kx-box{how}") for how in (".kx-pinned", ":focus-visible")
    )
    box(explorer, "exp").click()
    explorer.locator(".kx-follow", has_text="cos").click()
    expect(pinned).to_have_text(["cos"])
    for key, reached in ("p", "exp"), ("p", "sin"), ("u", "exp"), ("ArrowDown", "cos"):
        lab.page.keyboard.press(key)
        expect(focused).to_have_text([reached])
    assert focused.evaluate("e => getComputedStyle(e).outlineStyle") == "solid"
    lab.page.keyboard.press("Enter")
    expect(explorer.locator(".kx-source .kx-pinned .kx-number")).to_have_text(["4"])


def test_the_selection_goes_both_ways(lab):
    lab.run(SMALL + ";")
    explorer = lab.explore("view = t.widget()\nview")
    box(explorer, "exp").click()
    expect(output(lab, "view.selection['op'], view.selection['lines']")).to_have_text(
        re.compile(r"\('exp', \[3\]\)")
    )
    lab.run("view.selection = {'lines': [2]}")
    expect(explorer.locator(".kx-box.kx-pinned")).to_have_text(["sin"])
    lab.run("view.close()")


def test_text_is_downloaded_whole(lab):
    explorer = lab.explore(GRADIENT)
    explorer.get_by_role("tab", name="Text").click()
    with lab.page.expect_download() as download:
        explorer.get_by_role("button", name="Download").last.click()
    assert download.value.suggested_filename == "cpu_jaxpr.jaxpr"
    lab.run("open('stage', 'w').write(t.stages['jaxpr'].text)")
    assert download.value.path().read_text() == (lab.root / "stage").read_text()


def test_panes_resize_and_fill_the_screen(lab):
    explorer = lab.explore(SMALL)
    side = explorer.locator(".kx-side")
    before = side.bounding_box()["width"]
    explorer.get_by_role("separator").first.press("ArrowRight")
    assert side.bounding_box()["width"] == pytest.approx(before + 24, abs=2)
    explorer.get_by_role("button", name="Full screen").click()
    expect(lab.page.locator(".kx-explorer:fullscreen")).to_be_visible()
    assert explorer.locator(".kx-viewport").bounding_box()["height"] > 400
    lab.page.keyboard.press("f")
    expect(lab.page.locator(":fullscreen")).to_have_count(0)


def test_a_graph_past_the_limit_is_refused_and_its_text_works(lab):
    lab.run(
        "from kernelext.views.trace import payload\nlimit, payload.MOST_NODES = payload.MOST_NODES, 2"
    )
    try:
        explorer = lab.explore(SMALL)
    finally:
        lab.run("payload.MOST_NODES = limit")
    expect(explorer.locator(".kx-notice")).to_contain_text("3 operations are too many to draw")
    explorer.get_by_role("tab", name="Text").click()
    explorer.locator(".kx-row", has_text="= exp").click()
    expect(explorer.locator(".kx-source .kx-pinned .kx-number")).to_have_text(["3"])


def test_graphs_share_one_layout_worker(lab):
    first = lab.explore(GRADIENT)
    expect(first.locator(".kx-box").first).to_be_visible()
    workers = list(lab.page.workers)
    second = lab.explore(SMALL)
    expect(box(second, "exp")).to_be_visible()
    folded = first.locator(".kx-folded").first.element_handle()
    folded.click()
    lab.page.wait_for_function("(box) => !box.isConnected", arg=folded)
    assert workers and lab.page.workers == workers


@pytest.mark.parametrize("ending", ["deleted", "run again"])
def test_the_page_frees_an_explorer_whose_output_has_gone(lab, ending):
    explorer = lab.explore(GRADIENT)
    expect(box(explorer, "scores")).to_have_count(2)
    explorer.evaluate("(element) => { window.drawn = new WeakRef(element) }")
    if ending == "deleted":
        lab.clear()
    else:
        expect(lab.run("", index=1).locator(".kx-box").first).to_be_visible()
    lab.page.request_gc()
    assert lab.page.evaluate("drawn.deref() === undefined")
