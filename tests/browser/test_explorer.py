"""The explorer in real JupyterLab, on what the real magics produce."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SETUP = """%load_ext kernelext
import threading, jax, jax.numpy as jnp, kernelext.views.ticker
x = jnp.ones((8, 8))
def wave(a):
    return jnp.cos(a) * 2"""
CELL = """%%trace -o t
a = jnp.sin(x)
# no code here
b = jnp.exp(a)
wave(b)"""
PINNED = re.compile("kx-pinned")


@pytest.fixture(scope="module", autouse=True)
def arrays(session_lab):
    session_lab.run(SETUP)


def source_line(explorer, number):
    return explorer.locator(f'[data-place="0:{number}"]')


def box(explorer, title):
    titles = explorer.page.locator(".kx-box-title").get_by_text(title, exact=True)
    return explorer.locator(".kx-box:visible", has=titles)


def lit(explorer, how):
    return explorer.locator(f".kx-box.kx-{how}:visible .kx-box-title")


def code_lines(explorer, selector=""):
    return explorer.locator(f".kx-sheet .kx-row{selector}:visible")


def tab(explorer, name):
    explorer.get_by_role("tab", name=name, exact=True).first.click()


def brightness(element, css_property):
    """From 0 to 1. A transparent colour fails: it would show whatever is behind."""
    colour = element.evaluate("(e, name) => getComputedStyle(e)[name]", css_property)
    red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", colour))
    assert all(a > 0.8 for a in alpha)
    return (red + green + blue) / 765


def test_source_graph_and_text_light_each_other(lab):
    explorer = lab.explore(CELL)
    expect(explorer.locator(".kx-source .kx-linked .kx-number")).to_have_text(["2", "4", "5", "5"])
    expect(box(explorer, "exp")).to_be_visible()  # drawing the graph clears what is hovered

    source_line(explorer, 4).hover()
    expect(lit(explorer, "hovered")).to_have_text(["exp"])
    box(explorer, "cos").hover()
    lines = explorer.locator(".kx-source .kx-hovered .kx-code")
    expect(lines).to_have_text(["wave(b)", "return jnp.cos(a) * 2"])

    box(explorer, "sin").click()
    expect(source_line(explorer, 2)).to_have_class(PINNED)
    expect(explorer.locator(".kx-details")).to_contain_text("f32[8,8]")
    tab(explorer, "Text")
    expect(code_lines(explorer, ".kx-pinned")).to_contain_text(["= sin "])
    code_lines(explorer).filter(has_text="= exp").click()
    expect(explorer.locator(".kx-source .kx-pinned .kx-number")).to_have_text(["4"])
    tab(explorer, "Graph")
    expect(lit(explorer, "pinned")).to_have_text(["exp"])
    lab.page.keyboard.press("Escape")
    expect(explorer.locator(".kx-pinned:visible")).to_have_count(0)


def test_groups_fold_and_open_in_place(lab):
    explorer = lab.explore(CELL)
    explorer.get_by_role("button", name="Fold wave").click()
    expect(box(explorer, "cos")).to_have_count(0)
    source_line(explorer, 5).hover()
    expect(lit(explorer, "hovered")).to_contain_text(["wave"])
    box(explorer, "wave").click()
    expect(box(explorer, "cos")).to_be_visible()


def test_later_stages_are_computed_on_demand_and_keep_the_pin(lab):
    explorer = lab.explore(CELL)
    expect(lab.run("list(t.stages.computed)")).to_contain_text("['jaxpr']")
    source_line(explorer, 2).click()
    tab(explorer, "stablehlo")
    expect(code_lines(explorer, ".kx-pinned")).to_contain_text(["stablehlo.sine"])
    tab(explorer, "kernels")
    expect(explorer.locator(".kx-kernel.kx-pinned")).to_have_count(1)
    expect(code_lines(explorer, ".kx-pinned").filter(has_text="sine(")).to_have_count(1)
    explorer.locator(".kx-kernel-bar").get_by_role("tab", name="llvm").click()
    expect(code_lines(explorer).filter(has_text="float").first).to_be_visible()

    # XLA's LLVM and PTX link a kernel at a time, so no line may take one source line's colour.
    expect(explorer.locator(".kx-text-note")).to_contain_text("links to its whole kernel")
    line = code_lines(explorer).filter(has_text="float").first
    line.click()
    expect(explorer.locator(".kx-status")).to_contain_text("(its whole kernel)")
    assert not line.evaluate("e => e.style.getPropertyValue('--kx-line')")


def test_pytorch_kernels_link_to_the_cell(lab):
    lab.run("import torch\nu = torch.ones(64, 64)")
    explorer = lab.explore("%%kernels\nv = u.pow(2).mean(-1, keepdim=True)\nu * torch.rsqrt(v)")
    code_lines(explorer, ".kx-linked").filter(has_text="sqrt").first.click()
    expect(source_line(explorer, 3)).to_have_class(PINNED)
    tab(explorer, "fx")
    expect(lit(explorer, "pinned").filter(has_text="rsqrt")).to_have_count(1)


def test_a_request_with_no_pane_of_its_own_fails_in_the_status_line(lab):
    lab.run("import torch\nu = torch.ones(64, 64)")
    explorer = lab.explore("%%trace --eager -t h100\nu.sin()")
    lab.run(
        """from kernelext.views.trace import explorer as served
def failing_once(trace, usual=served.outlook_payload):
    served.outlook_payload = usual
    raise RuntimeError("The outlook is lost")
served.outlook_payload = failing_once"""
    )
    tab(explorer, "kernels")
    expect(explorer.locator(".kx-status")).to_contain_text("The outlook is lost")
    expect(explorer.locator(".kx-kernel", has_text="sin")).to_be_visible()


def test_stop_reaches_the_work_and_it_can_be_tried_again(lab):
    explorer = lab.explore(CELL)
    lab.run(
        """from kernelext.support import progress
stopped, compute = threading.Event(), t.stages._compute
def endless_at_first(name):
    progress.step("Pondering")
    try:
        while not stopped.wait(0.01):
            progress.stop_if_cancelled()
    finally:
        stopped.set()
    return compute(name)
t.stages._compute = endless_at_first"""
    )
    tab(explorer, "stablehlo")
    expect(explorer.get_by_role("status")).to_contain_text("Pondering")
    explorer.get_by_role("button", name="Stop").click()
    expect(lab.run("stopped.wait(100)").locator(".jp-OutputArea")).to_contain_text("True")
    explorer.get_by_role("button", name="Try again").click()
    expect(code_lines(explorer).filter(has_text="stablehlo.sine")).to_be_visible()


def test_the_progress_line_ticks_and_then_leaves(lab):
    cell = lab.start(
        """import pathlib, time
with kernelext.views.ticker.progress_line():
    kernelext.support.progress.step("Pondering")
    while not pathlib.Path("done").exists():
        time.sleep(0.05)"""
    )
    expect(cell.locator(".jp-OutputArea")).to_contain_text(re.compile(r"Pondering … [\d.]+ s"))
    (lab.root / "done").touch()
    expect(cell.locator(".jp-OutputArea")).to_have_text("")


def test_markup_in_the_source_stays_text(lab):
    markup = "</script><img src=x><b>bold</b>"
    cell = lab.run(f"%%trace\nwith jax.named_scope('<img>'):\n    y = -x + 1  # {markup}\ny")
    expect(cell.locator(".kx-source")).to_contain_text(markup)
    expect(cell.locator(".kx-static")).to_contain_text(markup)
    expect(box(cell, "neg")).to_be_visible()
    expect(cell.locator(".jp-OutputArea img")).to_have_count(0)


def test_it_follows_the_theme_and_sets_both_colours(lab):
    explorer = lab.explore(CELL)
    assert brightness(explorer, "color") < 0.3 < 0.9 < brightness(explorer, "backgroundColor")
    lab.theme("Dark")
    try:
        # As in VS Code: a dark page that puts widgets in a white container.
        explorer.evaluate("e => e.parentElement.style.background = 'white'")
        assert brightness(explorer, "backgroundColor") < 0.2 < 0.8 < brightness(explorer, "color")
    finally:
        lab.theme("Light")


def test_keys_in_the_widget_are_not_notebook_shortcuts(lab):
    explorer = lab.explore(CELL)
    lab.run("1")
    box(explorer, "sin").click()
    state = "[panel.content.widgets.length, panel.content.activeCellIndex]"
    before = lab.page.evaluate(state)
    top = box(explorer, "sin").bounding_box()["y"]
    lab.page.keyboard.press("a")
    lab.page.keyboard.press("Shift+ArrowDown")
    assert box(explorer, "sin").bounding_box()["y"] < top
    assert lab.page.evaluate(state) == before

    source_line(explorer, 2).click()
    assert lab.page.evaluate("panel.model.dirty")
    lab.page.keyboard.press("ControlOrMeta+s")
    lab.page.wait_for_function("!panel.model.dirty")
    lab.page.keyboard.press("a")
    assert lab.page.evaluate(state) == before
    lab.page.keyboard.press("Escape")
    expect(source_line(explorer, 2)).not_to_have_class(PINNED)
    lab.page.keyboard.press("a")  # which now adds a cell
    lab.page.wait_for_function(f"panel.content.widgets.length == {before[0] + 1}")


def test_rerunning_a_cell_leaves_one_live_widget(lab):
    # Those that other tests made by `.widget()` are their callers' to close.
    lab.run("import ipywidgets\nkernelext.views.live.close_all()\nipywidgets.Widget.close_all()")
    cell = lab.run(CELL)
    for _ in range(49):
        lab.run(CELL, index=2)
    expect(cell.locator(".kx-explorer")).to_be_visible()
    expect(cell.locator(".kx-static")).to_be_hidden()
    live = lab.run("sorted(type(w).__name__ for w in ipywidgets.widget._instances.values())")
    expect(live.locator(".jp-OutputArea")).to_contain_text("['Explorer', 'Layout']")
    lab.run("kernelext.views.live.close_all()")
    expect(cell.locator(".kx-static")).to_be_visible()


@pytest.mark.parametrize("trusted", [True, False])
def test_a_notebook_reopened_with_no_kernel_is_readable(lab, trusted):
    lab.explore(CELL.replace("%%trace", "%%kernels"))
    saved = nbformat.reads(lab.page.evaluate("panel.model.toString()"), as_version=4)
    assert "widgets" not in saved.metadata
    lab.clear()  # or the live static view's <style> would apply to the whole page
    with lab.reopened(saved, trusted=trusted) as notebook:
        expect(notebook.locator(".kx-static")).to_be_visible()
        expect(notebook.locator(".kx-static")).to_contain_text(
            re.compile("jnp.sin.*sine.*= sin", re.S)
        )
        assert notebook.locator(".jp-OutputArea style").count() == trusted
        if trusted:
            expect(
                notebook.get_by_text(re.compile("model not found|Loading widget"))
            ).to_be_attached()
        assert not re.search("model not found|Loading widget", notebook.inner_text())


def test_a_refs_uses_are_drawn_in_order(lab):
    lab.run("%load_ext kernelext\nimport jax, jax.numpy as jnp\nx = jnp.ones(4)")
    explorer = lab.explore(
        "%%jaxpr --grad\nacc = jax.new_ref(x)\nacc[1] = jnp.sin(acc[0])\nacc[1:]"
    )
    titles = explorer.locator(".kx-effect .kx-box-title")
    expect(titles.first).to_have_text("new_ref acc")
    uses = titles.all_inner_texts()
    assert uses[1:4] == ["read acc[0]", "write acc[1]", "read acc[1:]"]
    assert "accumulate grad acc[0]" in uses
    expect(explorer.locator(".kx-order")).to_have_count(len(uses) - 2)  # each Ref's first has none
    explorer.get_by_role("tab", name="saved").click()
    expect(explorer.locator(".kx-sheet:visible")).to_contain_text("1 value, 4 bytes")


def test_costs_and_measured_time(lab):
    lab.run("%load_ext kernelext\nimport jax.numpy as jnp\nm = jnp.ones((500, 500))")
    explorer = lab.explore("%%bench\nh = m @ m\nh + 1")
    expect(explorer.locator(".kx-source .kx-heat").first).to_contain_text("%")
    expect(explorer.locator(".kx-hint")).to_contain_text("is in no kernel")
    explorer.get_by_role("tab", name="costs").click()
    expect(explorer.locator(".kx-cost").first).to_contain_text("Line 2250 MFLOP3 MB")
    explorer.locator(".kx-curve > div").last.click()
    expect(explorer.locator(".kx-source .kx-pinned")).to_contain_text("h + 1")
