"""A trace saved as a page, opened from the disk with no network."""

from pathlib import Path

import pytest
from playwright.sync_api import expect
from views.made_up import MARKUP, make_trace

import kernelext

pytestmark = pytest.mark.browser

FILES = Path(__file__).parents[1] / "saving" / "version1"


@pytest.fixture
def opened(session_lab, tmp_path):
    """Any error, breach of the page's policy or request for another file fails the test."""
    pages, faults = [], []

    def opened(trace, name="my trace.html", **options):
        trace = kernelext.load(FILES / trace) if isinstance(trace, str) else trace
        trace.save(tmp_path / name)
        address = (tmp_path / name).as_uri()

        def requested(request):
            if not request.is_navigation_request() and not request.url.startswith("blob:"):
                faults.append(request.url)

        page = session_lab.page.context.browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("request", requested)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: note.type == "error" and faults.append(note.text))
        page.goto(address)
        return page

    yield opened
    for page in pages:
        page.close()
    assert not faults


def tab(page, name):
    page.get_by_role("tab", name=name, exact=True).first.click()


def boxes(page, title):
    return page.locator(".kx-box:visible", has_text=title)


def code(page, text):
    return page.locator(".kx-sheet .kx-row:visible", has_text=text)


def test_what_was_computed_is_there_and_linked(opened):
    page = opened("jax.json")
    expect(page).to_have_title("my trace · jax for cpu · kernelext")
    tab(page, "stablehlo")
    page.locator('[data-place="0:2"]').click()
    expect(page.locator(".kx-sheet .kx-pinned:visible").first).to_contain_text("dot_general")
    tab(page, "jaxpr")
    expect(boxes(page, "dot_general").first).to_be_visible()
    tab(page, "By kernel")
    expect(boxes(page, "tanh + ").first).to_be_visible()
    tab(page, "costs")
    expect(page.locator(".kx-column")).to_contain_text("352")
    expect(page.locator(".kx-static")).to_be_hidden()


def test_what_was_not_computed_says_how_to_get_it(opened):
    page = opened("jax.json")
    notice = page.locator(".kx-notice:visible")
    tab(page, "asm")
    expect(notice).to_contain_text("wasn't computed when this file was saved")
    expect(notice).to_contain_text("t.on('cpu').stages['asm']")
    expect(notice.get_by_role("button")).to_have_count(0)
    expect(notice).to_contain_text("[*t.on('cpu').stages.values()]")
    page.get_by_label("Target", exact=True).select_option(label="h100 (not saved)")
    expect(notice).to_contain_text("t.on('h100')")


def test_every_tab_has_content_or_is_marked(opened):
    column, seen = opened("torch.json").locator(".kx-column").first, set()
    for row in (".kx-tabs", ".kx-kernel-bar"):
        tab(column, "kernels")
        for each in column.locator(row).get_by_role("tab").all():
            each.click()
            is_marked = "kx-unsaved" in (each.get_attribute("class") or "")
            seen.add((row, is_marked))
            expect(column.locator(".kx-progress:visible")).to_have_count(0)
            expect(column.locator(".kx-notice:visible")).to_have_count(int(is_marked))
    assert len(seen) == 4


def test_a_target_that_was_reached_but_not_shown(opened):
    page = opened(kernelext.load(FILES / "torch.json").on("metal"))
    expect(code(page, "kernel void generated_kernel")).to_be_visible()
    page.get_by_label("Target", exact=True).select_option("h100")
    expect(code(page, "tl.store")).to_be_visible()
    tab(page, "ttir")
    expect(code(page, "tt.store")).to_be_visible()
    tab(page, "ptx")
    expect(page.locator(".kx-notice:visible")).to_contain_text(".kernels[1].stages['ptx']")


def test_it_fills_the_window_in_the_systems_theme(opened):
    page = opened("torch.json", color_scheme="dark", viewport={"width": 900, "height": 900})
    explorer = page.locator(".kx-explorer")
    expect(explorer).to_have_css("background-color", "rgb(22, 24, 27)")
    assert explorer.bounding_box() == {"x": 0, "y": 0, "width": 900, "height": 900}
    footer = page.locator(".kx-footer").bounding_box()
    assert footer["y"] + footer["height"] == 900
    page.emulate_media(color_scheme="light")
    expect(explorer).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.parametrize("scripts", [True, False])
def test_markup_stays_text(opened, scripts):
    note = f"<!--<script>{MARKUP}"
    trace = make_trace(text=f"{note}\n", note=note)
    page = opened(trace, "<img src=x>&amp;.html", java_script_enabled=scripts)
    shown = page.locator(".kx-explorer" if scripts else ".kx-static")
    expect(shown).to_be_visible()
    expect(shown).to_contain_text(f"# {note}")
    assert page.title().startswith("<img src=x>&amp; · ")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_the_policy_allows_no_network_and_no_other_script(opened):
    page = opened("lazy.json")
    expect(page.locator(".kx-box").first).to_be_visible()
    policy = page.locator('[http-equiv="Content-Security-Policy"]').get_attribute("content")
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules.pop("default-src") == "'none'"
    assert rules.pop("script-src").startswith("'sha256-")
    assert set(rules.values()) <= {"'none'", "blob:", "data:", "'unsafe-inline'"}
