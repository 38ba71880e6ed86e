"""The timeline of Refs, in JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SETUP = """
%reload_ext kernelext
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl
"""
LOOP = """%%refs
counts = jax.new_ref(jnp.zeros(1000, int))
total = jax.new_ref(0)
def add(i, _):
    counts[i % 1000] += 1
    jax.ref.addupdate(total, ..., i)
jax.lax.fori_loop(0, 4000, add, None)
counts[jnp.array([7, 7])] = jnp.array([1, 2])  # <b>twice</b>
jax.freeze(counts), jax.freeze(total)"""
KERNEL = """%%refs
def flip(x_ref, o_ref):
    o_ref[...] = x_ref[...] * 2
x = jnp.arange(400.0).reshape(20, 20)
specs = [pl.BlockSpec((10, 10), f) for f in (lambda i, j: (j, i), lambda i, j: (i, j))]
pl.pallas_call(flip, x, grid=(2, 2), in_specs=specs[:1], out_specs=specs[1])(x)"""


@pytest.fixture
def show(lab):
    lab.run(SETUP)
    return lab.explore


def at(view, event):
    detail = view.locator(".kx-detail")
    expect(detail).to_have_attribute("data-event", str(event))
    return detail


def touched(detail, side):
    return detail.locator(f"[data-side={side}] .kx-touched")


def test_keys_and_the_slider_step_through_many_events(lab, show):
    view = show(LOOP)
    cells = lab.page.locator(".jp-Cell").count()
    view.get_by_role("slider").fill("9004")
    expect(at(view, 9004)).to_contain_text("write counts[1]line 5 · iteration 3001")
    expect(touched(view, "before")).to_have_text("3")
    expect(touched(view, "after")).to_have_text("4")
    assert view.locator(".kx-marks > *").count() < 200
    view.focus()
    for key, event in [("ArrowRight", 9005), ("ArrowDown", 9008), ("Shift+ArrowLeft", 9006)]:
        lab.page.keyboard.press(key)
        at(view, event)
    lab.page.keyboard.press("b")  # the notebook would add a cell
    lab.page.keyboard.press("Home")
    at(view, 0)
    assert lab.page.locator(".jp-Cell").count() == cells

    view.locator('[data-place="0:6"]').click()
    at(view, 2)
    lab.page.keyboard.press("ArrowRight")
    expect(at(view, 5)).to_contain_text("accumulate total[...]")
    expect(view.locator(".kx-row.kx-current")).to_contain_text("addupdate")

    view.locator(".kx-finding[data-kind=duplicate]").click()
    expect(touched(at(view, 12000), "after")).to_have_attribute("data-count", "×2")  # noqa: RUF001
    expect(view.locator(".kx-source")).to_contain_text("<b>twice</b>")


def test_a_typed_event_shows_enough_digits_to_tell_before_from_after(show):
    view = show(
        "%%refs\na, n = jax.new_ref(1000.25), jax.new_ref(20000001)\n"
        "a[...] += 2\nn[...] += 1\njax.freeze(a), jax.freeze(n)"
    )
    for event, values in {1: ["1000.25", "1002.25"], 3: ["20000001", "20000002"]}.items():
        view.get_by_label("Go to event").select_text()
        view.page.keyboard.type(f"{event}\n")
        expect(at(view, event).locator(".kx-touched")).to_have_text(values)


def test_a_kernels_blocks_show_and_the_static_view_outlives_the_widget(lab, show):
    view = show(KERNEL)
    view.get_by_role("slider").fill("3")
    blocks = at(view, 3).locator(".kx-block")
    expect(blocks).to_have_text(["x_ref[10:20, 0:10]", "o_ref[0:10, 10:20]"])
    expect(touched(view, "after").first).to_have_text("400")
    view.locator(".kx-map").click(position={"x": 2, "y": 2})
    expect(view.locator("[data-side=after] td").nth(1)).to_have_text("2")
    static_view = lab.page.locator(".kx-static-refs")
    expect(static_view).to_be_hidden()
    lab.run("from kernelext.views import live; live.close_all()")
    expect(static_view).to_be_visible()
    expect(static_view).to_contain_text("[0:10, 10:20]")


def test_early_events_show_while_the_kernel_is_busy(lab, show):
    view = show(LOOP.replace("4000", "100"))
    lab.start("import time; time.sleep(3)")
    view.get_by_role("slider").fill("200")
    expect(view.locator(".kx-status")).to_contain_text("Waiting for the running cell")
    view.get_by_role("slider").fill("4")
    expect(at(view, 4)).to_contain_text("write counts[1]")
    lab.page.evaluate("async () => { await window.running }")
