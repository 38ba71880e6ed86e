"""`%%kernels` shows its graph at once, and each target as it arrives."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
# Each target's lowering waits until the test has made a file with that target's name.
SETUP = """
%reload_ext kernelext
import pathlib, time, torch, unittest.mock
from kernelext.backends.torch.inductor.recipe import InductorRecipe
from kernelext.support import progress
x, generated = torch.ones(8, 8), InductorRecipe._generated
def gated(recipe, *arguments):
    while not pathlib.Path({folder!r}, recipe.target.name).exists():
        progress.stop_if_cancelled()
        time.sleep(0.02)
    return generated(recipe, *arguments)
InductorRecipe._generated = gated
"""
CELL = "%%kernels -t metal -t cpu -o t\n(x @ x).sin().sum(0)"


@pytest.fixture
def gates(lab, tmp_path):
    lab.run(SETUP.format(folder=str(tmp_path)))
    yield tmp_path
    for name in "metal", "cpu":
        (tmp_path / name).touch()
    lab.run("InductorRecipe._generated = generated")


def test_the_graph_comes_first_and_each_column_follows(lab, gates):
    cell = lab.start(CELL)
    answers, columns = cell.locator(".kx-answer"), cell.locator(".kx-column")
    expect(columns.nth(0).locator(".kx-box", has_text="sin")).to_be_visible(timeout=60_000)
    expect(answers).to_contain_text(["Generating kernels"] * 2)
    (gates / "metal").touch()
    expect(answers).to_contain_text(["2 launches", "Generating kernels"], timeout=60_000)
    expect(columns.nth(0).locator(".kx-kernel")).to_have_count(2)

    columns.nth(1).get_by_role("button", name="Fit").click()  # so this column stays as it is
    (gates / "cpu").touch()
    lab.page.evaluate("async () => { await window.running }")
    expect(answers).to_contain_text(["2 launches"] * 2)
    expect(columns.nth(1).locator(".kx-box", has_text="sin")).to_be_visible()
    columns.nth(1).get_by_role("tab", name="kernels").click()
    expect(columns.nth(1).locator(".kx-kernel")).to_have_count(2)

    # The outputs are those of a cell that showed nothing early, and `t` can be shown again.
    expect(cell.locator(".kx-explorer")).to_have_count(1)
    saved = lab.page.evaluate("panel.model.sharedModel.cells.at(-1).getOutputs()")
    (static,) = (x for x in ("".join(o["data"].get("text/html", "")) for o in saved) if x)
    assert "cpp_fused" in static and "generated_kernel" in static
    expect(lab.explore("t").locator(".kx-kernel")).to_have_count(4)


def test_after_an_interrupt_the_graph_stays_and_kernels_come_on_request(lab, gates):
    cell = lab.start(CELL)
    expect(cell.locator(".kx-answer")).to_have_count(2, timeout=60_000)
    lab.page.evaluate("async () => { await panel.sessionContext.session.kernel.interrupt() }")
    expect(cell.locator(".kx-answer")).to_have_count(0)
    (gates / "metal").touch()
    cell.get_by_role("tab", name="kernels").first.click()
    expect(cell.locator(".kx-kernel")).to_have_count(2, timeout=60_000)


def test_a_cell_that_displays_nothing_has_no_preview(lab, gates):
    cell = lab.start(f"{CELL};")
    expect(cell).to_contain_text("Generating code with Inductor", timeout=60_000)
    for name in "metal", "cpu":
        (gates / name).touch()
    lab.page.evaluate("async () => { await window.running }")
    expect(cell.locator(".kx-explorer, [data-kx-static]")).to_have_count(0)
