"""The dashboard's notebook in Notebook 7, in Voila, and exported by nbconvert."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "10_dashboard.ipynb"
OUTPUTS = 5  # with a static view: two traces, their difference, the box and the dashboard
# Voila's and nbconvert's own templates ask CDNs for these, whatever a notebook holds.
THEIRS = re.compile(r"/(@fortawesome|mathjax|require\.js|mermaid|@jupyter-widgets/html-manager)")


@pytest.fixture
def templated(lab):
    """Those requests are blocked too, but don't fail the test."""
    yield lab
    lab.blocked[:] = [url for url in lab.blocked if not THEIRS.search(url)]


def works(page):
    static_views, views = page.locator("[data-kx-static]"), page.locator(".kx-explorer")
    board = page.locator(".kx-live-card .kx-dash")
    expect(board).to_contain_text("6 results")
    expect(static_views).to_have_count(OUTPUTS)
    expect(views.locator("visible=true")).to_have_count(OUTPUTS + 1)  # the box shows two
    expect(static_views.locator("visible=true")).to_have_count(0)

    views.first.get_by_role("tab", name="llvm", exact=True).first.click()  # computed on demand
    expect(views.first).to_contain_text("getelementptr")

    runs = board.locator(".kx-dash-runs tr")
    runs.filter(has_text="#1").click()
    expect(views.last).to_contain_text("jnp.sqrt")
    runs.filter(has_text="#2").get_by_role("button", name="Compare").click()
    expect(views.last).to_contain_text("#2")
    expect(views.last).to_contain_text("jax.lax.rsqrt")
    runs.filter(has_text="#4").get_by_role("button", name="Compare").click()
    side = page.locator(".kx-live-card", has_text=re.compile(r"B\s#4"))
    side.click()  # which fails if its box has no height, since Voila clips it

    expect(page.get_by_text("Selected lines: [3]", exact=True)).to_be_visible()
    page.locator(".widget-hbox .kx-explorer").first.locator('[data-place="0:2"]').click()
    expect(page.get_by_text("Selected lines: [2]", exact=True)).to_be_visible()


def test_notebook_7(lab):
    shutil.copy(NOTEBOOK, lab.root / "seven.ipynb")
    with lab.visiting("/notebooks/seven.ipynb") as page:
        session = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session"
        page.wait_for_function(f"{session}?.kernel?.status === 'idle'")
        page.evaluate("async () => { await jupyterapp.commands.execute('notebook:run-all-cells') }")
        works(page)
        page.evaluate(f"async () => {{ await {session}.shutdown() }}")


def test_voila(templated):
    shutil.copy(NOTEBOOK, templated.root / "app.ipynb")
    with templated.visiting("/voila/render/app.ipynb") as page:
        works(page)


@pytest.mark.parametrize("state", [False, True], ids=["without widget state", "with it"])
def test_nbconvert_shows_static_views_offline(templated, tmp_path, state):
    command = [sys.executable, "-m", "nbconvert", "--to=html", f"--output-dir={tmp_path}"]
    subprocess.run([*command, *["--execute"] * state, NOTEBOOK], check=True)
    [file] = tmp_path.glob("*.html")
    assert ('"application/vnd.jupyter.widget-state+json"' in file.read_text("utf-8")) == state
    with templated.visiting(file.as_uri()) as page:
        static_views = page.locator("[data-kx-static]:visible")
        expected = ["jnp.sqrt", "jax.lax.rsqrt", "rsqrt", "The same as eager", "6 results"]
        expect(static_views).to_contain_text(expected)
        expect(page.locator("body")).not_to_contain_text("model not found")
