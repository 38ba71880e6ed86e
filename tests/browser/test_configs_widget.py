"""A Triton kernel's configurations and badges, and the Edit button, in real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from browser.test_targets import code, columns, tab

pytestmark = [pytest.mark.browser, pytest.mark.triton]

SETUP = """%load_ext kernelext
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"N": n}, num_warps=w) for n, w in [(16, 1), (32, 2), (8, 1)]], [])
@triton.jit
def gram(x, out, N: tl.constexpr):
    tl.static_assert(N >= 16, "<img src=x> is too small")
    i, k = tl.arange(0, 16), tl.arange(0, N)
    tile = tl.load(x + i[:, None] * 32 + k[None, :])
    tl.store(out + i[:, None] * 64 + i[None, :] * 4, tl.dot(tile, tile.T))

halves = torch.ones(16, 32).half()"""
SOURCES = "panel.model.sharedModel.cells.map((cell) => cell.source)"


@pytest.fixture(scope="module", autouse=True)
def defined(session_lab):
    session_lab.run(SETUP)


def printed(lab, source):
    return lab.run(f"print({source})").locator(".jp-OutputArea pre").inner_text().strip()


def test_badges_and_a_chosen_candidates_code_also_in_a_saved_page(lab):
    explorer = lab.explore(
        "%%kernels -o t -t a100\nout = torch.empty(16, 64)\ngram[(1,)](halves, out)\nout"
    )
    explorer.get_by_role("button", name="Compile").click()
    # Each of 32 threads loads 8 of the 256 halves. The stored floats are 16 bytes apart.
    expect(code(explorer, "tl.load").locator(".kx-badge")).to_have_text(["16 B"])
    expect(code(explorer, "tl.store").locator(".kx-badge")).to_have_text(["4 B !", "TC"])
    expect(explorer.locator(".kx-finding")).to_contain_text("store to out isn't coalesced")
    facts, rows = explorer.locator(".kx-kernel-facts"), ".kx-config-table tbody tr"
    expect(facts).to_contain_text(re.compile("tensor cores: mma.*hand-written Triton"))
    expect(explorer.locator(".kx-kernel .kx-kernel-name")).to_have_text(re.compile("^gram"))

    tab(explorer, "configs")
    # An A100's core takes 32 blocks, which is half of its 64 warps if each has one.
    expect(explorer.locator(rows)).to_contain_text(["50%blocks", "%", "can't compile"])
    expect(explorer.locator(".kx-config-table")).to_contain_text("<img src=x> is too small")
    explorer.locator(rows).nth(1).click()
    expect(facts).to_contain_text("N=32 warps=2")
    explorer.get_by_role("switch").uncheck()
    expect(code(explorer, ".reqntid 64")).to_be_visible()

    lab.run("t.save('gram.html')")
    with lab.visiting((lab.root / "gram.html").as_uri()) as page:
        expect(page.locator(".kx-badge")).to_have_text(["16 B", "4 B !", "TC"])
        page.get_by_role("switch").uncheck()
        tab(page, "configs")
        page.locator(rows).nth(1).click()
        expect(code(page, ".reqntid 64")).to_be_visible()
        tab(page, "sass")
        expect(page.locator(".kx-notice:visible")).to_contain_text("configs[1].stages['sass']")

    tab(explorer, "sass")
    expect(code(explorer, "S2R").first).to_be_visible()
    tab(explorer, "configs")
    explorer.locator(rows).nth(2).click()
    expect(facts).to_contain_text("doesn't compile")


def test_edit_adds_two_cells_below_its_own_and_keeps_the_others(lab):
    lab.explore("%%kernels -o t -t a100 -t metal\nhalves.sin()")
    added = "panel.model.sharedModel.insertCell({}, {{cell_type: 'code', source: '{}'}}) && 0"
    lab.page.evaluate(added.format(2, "below = 1"))
    lab.page.evaluate(added.format(1, "above = 1"))  # so the explorer's cell has moved
    before = lab.page.evaluate(SOURCES)
    for count, column in enumerate(columns(lab.page), 1):
        column.get_by_role("button", name="Edit").evaluate("(b) => { b.click(); b.click() }")
        lab.page.wait_for_function(f"{SOURCES}.length >= {len(before) + 2 * count}")
    after = lab.page.evaluate(SOURCES)
    assert after[:3] + after[7:] == before
    assert [text.split()[0] for text in after[3:7:2]] == ["%%metal", "%%triton"]
    cells = "[*t.on('metal').kernels[0].cells(), *t.kernels[0].cells()]"
    assert printed(lab, f"{cells} == {after[3:7]!r}") == "True"

    # An output in a tab of its own is in no cell, and a saved page is in no notebook.
    lab.run("t.save('sine.html')")
    lab.page.evaluate("panel.content.activeCellIndex = 2")
    lab.command("notebook:create-output-view")
    explorer = lab.page.locator(".jp-LinkedOutputView")
    explorer.get_by_role("button", name="Edit").first.click()
    expect(explorer.locator(".kx-cell-text pre")).to_have_text(after[5:7])
    lab.page.locator(".lm-TabBar-tab", has_text="Output View").locator(
        ".lm-TabBar-tabCloseIcon"
    ).click()
    expect(explorer).to_have_count(0)
    with lab.visiting((lab.root / "sine.html").as_uri()) as page:
        page.get_by_role("button", name="Edit").first.click()
        expect(page.locator(".kx-notice:visible")).to_have_text(
            re.compile(r"saved page.*cells\(\)")
        )
