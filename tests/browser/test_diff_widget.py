"""Two traces compared, in JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SETUP = """
%reload_ext kernelext
import ipywidgets, jax, kernelext
x = jax.numpy.ones(8)
"""
CELL = """%%trace --text -o {}
h = x * {}  # </script><img src=x>
for _ in range(40):
    h = jax.lax.sin(h)
{};"""


@pytest.fixture
def lab(lab):
    lab.run(SETUP)
    lab.run(CELL.format("before", 2.5, "-h"))
    lab.run(CELL.format("after", 3.5, "-jax.lax.exp(h)"))
    return lab


def test_differences_show_and_the_rest_unfolds(lab):
    view = lab.explore("%irdiff before after")
    expect(view.get_by_role("tab").first).to_have_text("Operations1 added1 changed")
    expect(view.locator('.kx-pair[data-status="changed"] mark')).to_have_text(["2.5", "3.5"])
    expect(view.locator('.kx-pair[data-status="added"] b')).to_have_text(["exp"])
    expect(view.locator(".kx-written").first).to_contain_text("# </script><img src=x>")
    expect(view.locator("img")).to_have_count(0)
    view.get_by_role("button", name="36 unchanged operations").click()
    expect(view.locator(".kx-pair.kx-stop")).to_have_count(43)

    view.get_by_role("tab", name="Kernels").click()
    kernel = view.locator("[aria-expanded]")
    kernel.click()
    expect(view.locator('.kx-listed[data-status="added"]')).to_contain_text(["exponential"])
    expect(view.locator(".kx-listed mark")).to_contain_text(["2", "3"])
    kernel.click()
    expect(view.locator(".kx-listed")).to_have_count(0)


def test_a_replaced_operation_is_beside_its_replacement(lab):
    lab.run("a = %trace -jax.nn.relu(x)\nb = %trace -jax.lax.exp(x)")
    view = lab.explore("%irdiff --no-kernels a b")
    old, new = (view.locator(f'.kx-pair[data-status="{s}"]') for s in ("removed", "added"))
    expect(old.locator("b")).to_have_text(["relu"])
    expect(new.locator("b")).to_have_text(["exp"])
    left, right = old.bounding_box(), new.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] + 1
    new.click()
    expect(view.locator(".kx-chosen b")).to_have_text(["exp"])


def test_keys_select_and_python_observes_it_in_a_box(lab):
    view = lab.explore(
        "view, label = kernelext.irdiff(before, after).widget(), ipywidgets.Label('none')\n"
        "def heard(change):\n"
        "    label.value = '{name} {status} {lines}'.format(**change.new) if 'name' in change.new "
        "else 'none'\n"
        "view.observe(heard, 'selection')\n"
        "ipywidgets.HBox([view, label])"
    )
    label, cells = lab.page.locator(".widget-label:visible"), lab.page.locator(".jp-Cell").count()
    view.get_by_role("tab").first.focus()
    for key in ("a", "n", "n", "Enter"):
        lab.page.keyboard.press(key)
    expect(label).to_have_text("exp added [5]")
    expect(view.locator(".kx-chosen")).to_be_focused()
    expect(view.locator(".kx-chosen")).to_have_css("outline-style", "solid")
    assert lab.page.locator(".jp-Cell").count() == cells
    lab.page.keyboard.press("Escape")
    expect(label).to_have_text("none")

    lab.run("view.selection = {'kind': 'operation', 'index': 0}")
    expect(view.locator(".kx-chosen b")).to_have_text(["mul", "mul"])
