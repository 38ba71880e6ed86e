"""Reading a graph break, in real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

GATE = "def gate(v):\n    v = v.exp()\n    return v.sin() if v.sum() > 0 else v.cos()\n"


def test_a_break_in_a_library_gives_its_cause_its_place_and_a_fix(lab, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "gates.py").write_text(GATE)
    lab.run(
        f"%load_ext kernelext\nimport sys, torch\nsys.path.append({str(folder)!r})\n"
        "import gates\nsignal = torch.ones(4)"
    )
    explorer = lab.explore("%%fx\ngates.gate(signal * 2)")
    finding = explorer.locator(".kx-finding")
    expect(finding).to_have_count(1)
    text = finding.inner_text()
    assert text.startswith("graph break Python branches on a tensor's value")
    assert text.count("branch") == 1 and "Dynamo" not in text
    assert "torch.where" in text and "(gates.py, line 3)" in text
    finding.get_by_role("button", name="Show that line").click()
    expect(explorer.get_by_text("v.sum()").first).to_be_in_viewport()
