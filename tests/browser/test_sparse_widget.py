"""The sparse layout widget, in JupyterLab."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SETUP = """
%reload_ext kernelext
import numpy as np, scipy.sparse, jax.numpy as jnp
from jax.experimental import sparse as js
batched = js.BCSR.fromdense(jnp.array([[[0, 5], [0, 0]], [[1, 2], [0, 3]]]), n_batch=1)
twice = scipy.sparse.csr_array(([1, 4, 6, 0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
"""
BANDED = """
n = 1_000_000
rows = np.repeat(np.arange(n), 10)
columns = np.clip(rows + np.random.default_rng(0).integers(-5000, 5000, rows.size), 0, n - 1)
banded = scipy.sparse.csr_matrix((np.ones(rows.size, "f4"), (rows, columns)), shape=(n, n))
"""
WAIT = """
import os, time
while not os.path.exists("go on"):
    time.sleep(0.02)
os.remove("go on")
"""
PIXELS = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 40, 40).data]"


@pytest.fixture
def show(lab):
    lab.run(SETUP)

    def run(cell):
        view = lab.explore(cell).locator(".kx-sparse")
        expect(view.locator(".kx-chart").first).to_be_visible()
        return view

    return run


def rows(view, buffer, which=""):
    return view.locator(f"[data-buffer={buffer}] tbody tr{which}")


def go(view, index):
    box = view.get_by_label("Go to a row")
    box.fill(index)
    box.press("Enter")
    return box


def settled(view):
    expect(view.locator(".kx-pattern")).not_to_have_attribute("aria-busy", "true")


def test_zooming_ten_million_entries_to_one_finds_its_slot(lab, show):
    lab.run(BANDED)
    view = show("%sparse banded")
    canvas, status = view.locator("canvas"), view.locator(".kx-status")
    canvas.hover(position={"x": 200, "y": 200})
    expect(status).to_have_text(re.compile(r"Rows [\d,]+ to .* slots"))
    for cell in (2048, 1024, 512, 256, 128, 64, 32, 16):
        view.get_by_label("Zoom in").click()
        expect(view.locator(".kx-legend")).to_contain_text(f"in a cell of {cell:,} ")
    canvas.click(position={"x": 200, "y": 200})
    expect(view.locator(".kx-legend")).to_contain_text("value")
    settled(view)
    canvas.press("Escape")
    expect(rows(view, "indices", ".kx-pinned-row")).to_have_count(0)
    canvas.click(position={"x": 180, "y": 180})  # where going to an entry puts it
    row, column, slot = map(int, re.findall(r"(\d+), (\d+).*\[(\d+)", status.inner_text())[0])
    expect(rows(view, "indices", ".kx-pinned-row").locator("*")).to_have_text(
        [str(slot), str(column), re.compile(r"\d")]
    )
    expect(rows(view, "indptr", ".kx-pinned-row").locator("th")).to_have_text(str(row))
    truth = f"banded.indices[{slot}], np.searchsorted(banded.indptr, {slot}, 'right') - 1"
    expect(lab.run(f"print(*({truth})); del banded")).to_contain_text(f"{column} {row}")


def test_entries_slots_and_pointers_point_at_each_other(show):
    view = show("%sparse twice")
    status = view.locator(".kx-status")
    view.locator("canvas").hover(position={"x": 160, "y": 30})
    expect(status).to_contain_text("(0, 2) = 1 + 6")
    expect(rows(view, "indices", ".kx-pointed-row.kx-is-duplicate th")).to_have_text(["0", "2"])
    rows(view, "indices", ".kx-is-zero").hover()
    expect(status).to_have_text("(1, 1) = 0 · slot [3] · zero")
    expect(rows(view, "indptr", ".kx-pointed-row th")).to_have_text("1")
    rows(view, "indptr").first.hover()
    expect(rows(view, "indices", ".kx-pointed-row")).to_have_count(3)
    view.locator("[data-kind=unsorted] button").click()
    expect(rows(view, "indices", ".kx-pinned-row.kx-is-unsorted th")).to_have_text("1")


def test_a_larger_matrix_links_its_entries_and_reads_the_rulers_numbers(lab, show):
    view = show("%sparse scipy.sparse.eye_array(100, format='csr') * 3")
    view.locator("canvas").hover(position={"x": 202, "y": 202})
    expect(view.locator(".kx-status")).to_have_text("(50, 50) = 3 · slot [50]")
    expect(rows(view, "indices", ".kx-pointed-row th")).to_have_text("50")
    wide = show("%sparse scipy.sparse.eye_array(5000, format='csr')")
    go(wide, "2,000, 1e3")
    expect(rows(wide, "indptr", ".kx-pinned-row th")).to_have_text("2000")
    go(wide, "264,763")
    expect(wide.locator(".kx-status")).to_have_text("(264, 763): not stored")
    refusal = go(wide, "2,000").evaluate("input => input.validationMessage")
    assert refusal == "Type an index from (0, 0) to (4999, 4999)."

    lab.start(WAIT)
    try:
        go(wide, "3000 3000")
        expect(wide.get_by_role("status")).to_have_text("Waiting for the running cell…")
        assert (
            max(wide.locator("canvas").evaluate(PIXELS, [160, 160])[3::4]) < 128
        )  # no solid square
    finally:
        (lab.root / "go on").touch()
        lab.page.evaluate("async () => { await window.running }")
    expect(wide.locator(".kx-status")).to_have_text("(3000, 3000) = 1 · slot [3000]")
    expect(wide.get_by_role("status")).to_be_empty()


def test_a_file_has_its_note_and_is_readable_once_it_is_scrolled_to(lab, show):
    text = "%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 888\n"
    (lab.root / "m.mtx").write_text(text)
    view = show("%sparse m.mtx")
    expect(view.locator(".kx-file-note")).to_contain_text(re.compile("start at 0.* mirrored"))
    # After a reload, JupyterLab draws a cell that is far away before it puts it in the page.
    view.evaluate(
        """async (view) => {
          const frames = async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) };
          const parent = view.parentElement;
          view.remove();
          view.querySelector("[aria-label='Zoom out']").click();
          await frames();
          parent.append(view);
          await frames();
        }"""
    )
    pixels = view.locator("canvas").evaluate(PIXELS, [76, 12])
    assert any(
        blue < 100 and alpha > 200 for blue, alpha in zip(pixels[2::4], pixels[3::4], strict=True)
    )


def test_batches(show):
    view = show("%sparse batched")
    expect(rows(view, "indices", ".kx-is-padding th")).to_have_text(["0, 1", "0, 2"])
    view.get_by_label("Index along axis 0").fill("1")
    go(view, "1, 1")
    expect(view.locator(".kx-status")).to_have_text("(1, 1, 1) = 3 · slot [1, 2]")
    rows(view, "indices").first.click()
    expect(view.get_by_label("Index along axis 0")).to_have_value("0")
    go(view, "(1, 0, 1)")
    expect(view.locator(".kx-status")).to_have_text("(1, 0, 1) = 2 · slot [1, 1]")
    expect(view.get_by_label("Index along axis 0")).to_have_value("1")


def test_a_vast_matrix_and_a_label_with_markup(show):
    view = show(
        "%sparse {'<img>': scipy.sparse.coo_array(([7], ([5 * 10**8], [10**9 - 1])), "
        "shape=(10**9, 10**9))}['<img>']"
    )
    expect(view.locator("img")).to_have_count(0)
    view.locator("canvas").click(position={"x": 397, "y": 202})
    expect(view.locator(".kx-status")).to_have_text("(500000000, 999999999) = 7 · slot [0]")


def test_the_explorer_opens_a_sparse_input(lab, show):
    explorer = lab.explore("%jaxpr batched.todense()")
    # The static view shares class names with the explorer, and must not restyle it.
    expect(explorer.locator(".kx-box", has_text="bcsr_todense")).to_have_css("display", "flex")
    explorer.get_by_label("Show the layout of batched").click()
    expect(rows(explorer, "indices", ".kx-is-padding")).to_have_count(2)
    explorer.get_by_label("Close this layout").click()
    expect(explorer.locator(".kx-sparse")).to_have_count(0)


def test_a_saved_notebook_shows_the_picture_and_the_findings(lab, show):
    show("%sparse twice")
    expect(lab.page.locator(".kx-static-layout")).to_be_hidden()
    saved = nbformat.from_dict(lab.page.evaluate("panel.model.toJSON()"))
    with lab.reopened(saved, trusted=True) as panel:
        expect(panel.get_by_alt_text("Where the entries lie")).to_be_visible()
        expect(panel.locator(".kx-static-layout")).to_contain_text("add up: 1 + 6")
