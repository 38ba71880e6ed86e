"""This file comes last, since any later test would have to import both frameworks again."""

import pytest
from playwright.sync_api import expect

from browser.test_explorer import CELL, SETUP, tab

pytestmark = pytest.mark.browser


def test_a_restarted_kernel_is_reported(lab):
    lab.run(SETUP)
    explorer = lab.explore(CELL)
    board = lab.explore("%dashboard")
    gone, refresh = board.locator(".kx-dash-gone"), board.get_by_role("button", name="Refresh")
    expect(refresh).to_be_visible()
    expect(gone).to_be_hidden()
    lab.page.evaluate("async () => { await panel.sessionContext.restartKernel() }")
    expect(gone).to_be_visible()
    expect(refresh).to_be_hidden()
    tab(explorer, "hlo")
    expect(explorer.locator(".kx-notice:visible")).to_contain_text("Run the cell again")
