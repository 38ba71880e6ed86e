"""The dashboard, and views composed in boxes, in JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SETUP = """
%reload_ext kernelext
import kernelext, ipywidgets, numpy as np, scipy.sparse, jax, jax.numpy as jnp
x = jnp.arange(4.0)
"""
MARKUP = "</script><img src=x>"


@pytest.fixture(autouse=True)
def _setup(lab):
    lab.run(SETUP)


def entry(board, number):
    return board.locator(".kx-live-card .kx-dash-runs tr", has_text=f"#{number}")


def selects(lab, widget, expected):
    """The kernel handles the browser's message before any later cell."""
    shown = lab.run(f"print({widget}.selection)").locator(".jp-OutputArea-output")
    expect(shown).to_have_text(repr(expected))


def test_a_cell_that_is_edited_has_a_history_whose_runs_open_and_compare(lab):
    board = lab.run("%dashboard")
    expect(board.locator(".kx-live-card")).to_contain_text("No results yet")
    lab.run("t = %trace jnp.sin(x)")
    edited = f"t = %trace x @ x + 1  # {MARKUP}"
    lab.page.evaluate("text => panel.model.sharedModel.cells.at(-1).setSource(text)", edited)
    lab.run("", index=3)
    expect(board.locator(".kx-live-card")).to_contain_text("2 results from 1 cell")
    expect(entry(board, 2)).to_contain_text(MARKUP)
    expect(board.locator("img")).to_have_count(0)
    expect(board.locator(".kx-static")).to_be_hidden()
    entry(board, 1).click()
    opened = board.locator(".kx-explorer").nth(1)
    expect(opened).to_contain_text("jnp.sin(x)")
    entry(board, 2).get_by_role("button", name="Compare").click()
    expect(opened).to_contain_text("dot_general")
    expect(opened).to_contain_text("sin")
    entry(board, 1).press("ArrowUp")
    lab.page.keyboard.press("Enter")
    expect(opened).not_to_contain_text("jnp.sin(x)")
    expect(entry(board, 2)).to_be_focused()
    lab.page.keyboard.press("Escape")
    expect(opened).to_have_count(0)


def test_labels_stay_whole_past_a_hundred_results(lab):
    board = lab.run(
        "from kernelext.features.dashboard.history import history\n"
        "for n in range(1001): history.record([n], 'recompiles')\n%dashboard"
    )
    expect(entry(board, 1001)).to_contain_text("recompiles")
    cells = entry(board, 1001).locator("td")
    assert not any(cells.evaluate_all("all => all.map(td => td.scrollWidth > td.clientWidth)"))


def test_a_result_of_several_views_goes_beside_another(lab):
    lab.run("c = %check -t cpu jnp.sin(x)\nb = %bench -d cpu jnp.sin(x)")
    board = lab.run(
        "board = kernelext.dashboard().widget()\nboard.selection = {'entries': [1, 2]}\nboard"
    )
    check, bench = board.locator(".kx-check"), board.locator(".kx-bench")
    expect(check).to_be_visible()
    bench.get_by_role("cell", name="compiled", exact=True).click()  # so it isn't clipped
    assert bench.bounding_box()["y"] == check.bounding_box()["y"]
    selects(lab, "board.view.children[1].children[1]", {"row": 1})
    lab.run("board.close()")


@pytest.mark.parametrize("trusted", [True, False])
def test_a_saved_dashboard_lists_what_came_after_it(lab, trusted):
    board = lab.run("%dashboard")
    lab.run("s = %sparse np.eye(3)")
    expect(entry(board, 1)).to_be_visible()
    saved = nbformat.from_dict(lab.page.evaluate("panel.model.toJSON()"))
    with lab.reopened(saved, trusted=trusted) as page:
        expect(page.get_by_text("1 result from 1 cell")).to_be_visible()
        expect(page.get_by_text("3 \u00d7 3 float64")).to_be_visible()
        expect(page.get_by_text("model not found").locator("visible=true")).to_have_count(0)


def test_views_share_a_row_in_a_tab_that_starts_hidden(lab):
    cell = lab.run(
        "r = %refs jax.new_ref(x)[1:3]\n"
        "results = r, kernelext.sparse(np.eye(3)), kernelext.op('sin'), kernelext.trace(jnp.cos, x)\n"
        "views = [result.widget() for result in results]\n"
        "rows = map(ipywidgets.HBox, [views[:2], views[2:]])\n"
        "kernelext.show(ipywidgets.Tab([ipywidgets.Label('first'), *rows], titles=list('ABC')))"
    )
    expect(cell.locator(".kx-explorer")).to_have_count(4)
    expect(cell.locator(".kx-static:visible")).to_have_count(0)
    for tab, parts in {"B": [".kx-marks > *", "canvas"], "C": [".kx-op-tabs", "text=cos"]}.items():
        cell.get_by_role("tab", name=tab, exact=True).click()
        row = cell.locator(".widget-hbox:visible")
        views = row.locator(".kx-explorer")
        for view, part in zip(views.all(), parts, strict=True):
            expect(view.locator(part).last).to_be_visible()
            assert view.bounding_box()["width"] == pytest.approx(
                row.bounding_box()["width"] / 2, abs=6
            )


def test_the_keyboard_selects_a_slot_in_both_copies_and_python_can_too(lab):
    cell = lab.run(
        "view = kernelext.sparse(scipy.sparse.eye(500, k=1, format='csr')).widget()\n"
        "ipywidgets.VBox([view, view])"
    )
    tables = cell.locator("[data-buffer=indices] table")
    expect(tables.last.locator("td").first).to_have_text("1")
    cell.locator("[data-buffer=indptr] table").first.focus()
    for key in ("Tab", "End", "ArrowUp"):
        lab.page.keyboard.press(key)
    cursor = tables.first.locator(".kx-cursor")
    expect(cursor.locator("*")).to_have_text(["497", "498", "1"])
    expect(cursor).to_have_css("outline-style", "solid")
    lab.page.keyboard.press("Enter")
    pinned = tables.locator(".kx-pinned-row th")
    expect(pinned).to_have_text(["497", "497"])
    label = "(497, 498) = 1 · slot [497]"
    selects(lab, "view", {"label": label, "slot": 497, "index": [497, 498]})
    lab.run("view.selection = {'slot': 200}")
    expect(pinned).to_have_text(["200", "200"])
    lab.run("view.selection = {}")
    expect(pinned).to_have_count(0)


def test_a_timelines_event(lab):
    cell = lab.run(
        "def f(x):\n    r = jax.new_ref(x)\n    r[0] = 1.0\n    r[1] = r[2]\n"
        "view = kernelext.refs(f, x).widget()\nview.selection = {'event': 2}\nview"
    )
    expect(cell.locator(".kx-detail")).to_have_attribute("data-event", "2")
    cell.get_by_label("Previous event").click()
    selects(lab, "view", {"event": 1, "ref": "r", "kind": "read"})


def test_an_operators_page_and_tab(lab):
    cell = lab.run("view = kernelext.op('sin').widget()\nview")
    cell.get_by_role("tab", name="JVP", exact=True).click()
    selects(lab, "view", {"op": "sin", "tab": "JVP"})
    lab.run("view.selection = {'op': 'cumsum', 'tab': 'batching'}")
    expect(cell.locator(".kx-op-header b")).to_have_text("cumsum")
    expect(cell.get_by_role("tab", selected=True)).to_have_text("batching")


def test_a_checks_row(lab):
    cell = lab.run("view = kernelext.check(jnp.sin, x, target='cpu').widget()\nview")
    cell.get_by_text("✓ match").click()
    selects(lab, "view", {"row": 0})
    lab.run("view.selection = {}")
    expect(cell.locator("[aria-selected=true]")).to_have_count(0)
