"""The explorer on large graphs, in JupyterLab and headless Chromium.

It exits with 1 if a target is missed.
"""

import itertools
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

TESTS = Path(__file__).parents[1] / "tests"
SETUP = f"""%load_ext kernelext
import runpy, jax, jax.numpy as jnp
workloads = runpy.run_path({str(TESTS / "workloads.py")!r})"""
LAYERED = "%%jaxpr -o t\njax.grad(loss)(params, x)"
# No stretch of it repeats, and every step reads `x`.
FLAT = """%%jaxpr -o t
a = x
for step in steps:
    a = jax.lax.add(step(a), x)
a"""
STEPS = """import random
random.seed(0)
x = jnp.ones(8)
steps = random.choices([jax.lax.sin, jax.lax.cos, jax.lax.exp, jax.lax.neg, jax.lax.abs], k={})"""

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
# From the widget's data reaching the page until its boxes are painted.
WATCH = f"""() => {{
  window.firstPaint = new Promise((resolve) => {{
    let arrived;
    const kernel = panel.sessionContext.session.kernel;
    kernel.iopubMessage.connect((_, message) => {{
      if (message.buffers?.length) arrived ??= performance.now();
    }});
    new MutationObserver(async (_, observer) => {{
      if (!arrived || !document.querySelector(".kx-box")) return;
      observer.disconnect();
      await {PAINTED};
      resolve(performance.now() - arrived);
    }}).observe(document.body, {{ childList: true, subtree: true }});
  }});
}}"""
OPEN = f"""async (explorer) => {{
  const box = [...explorer.querySelectorAll(".kx-folded")].at(-1);
  if (!box) return null;
  const start = performance.now();
  box.click();
  while (box.isConnected) await new Promise(requestAnimationFrame);
  await {PAINTED};
  return performance.now() - start;
}}"""
# The script's time and the restyling that it causes, for each box and source line.
HOVER = """(explorer) => [...explorer.querySelectorAll(".kx-linked")].map((each) => {
  const start = performance.now();
  each.dispatchEvent(new Event("mouseenter"));
  each.dispatchEvent(new Event("pointerenter"));
  explorer.offsetHeight;
  const taken = performance.now() - start;
  each.dispatchEvent(new Event("pointerleave"));
  each.dispatchEvent(new Event("mouseleave"));
  explorer.offsetHeight;
  return taken;
})"""
# First a wheel scrolls, and then the scroll bar is dragged to the end. Each frame gives the time of
# the explorer's script with the layout that it causes, and the whole time until the next frame.
SCROLL = """async (scroller) => {
  const gaps = [];
  await new Promise(requestAnimationFrame);
  for (let frame = 0; frame < 300; frame++) {
    const start = performance.now();
    scroller.scrollTop += frame < 200 ? 120 : scroller.scrollHeight / 100;
    scroller.onscroll();
    scroller.offsetHeight;
    const ours = performance.now() - start;
    await new Promise(requestAnimationFrame);
    gaps.push([ours, performance.now() - start]);
  }
  return gaps;
}"""


def figures(lab, cell, most):
    """Draw the graph anew, and yield each figure's label, value and bound."""
    lab.clear()
    lab.page.request_gc()  # or this drawing would pay for collecting the last one
    lab.page.evaluate(WATCH)
    explorer = lab.explore(cell)
    painted = lab.page.evaluate("firstPaint")
    size = explorer.locator(".kx-status").inner_text().split(", ")[0]
    yield f"{size}: first paint, ms", painted, most
    yield "  the slowest hover, ms", max(explorer.evaluate(HOVER)), 16
    opened = [explorer.evaluate(OPEN) for _ in range(5)]
    yield "  the slowest of five groups to open, ms", max(filter(None, opened)), 200
    explorer.get_by_role("tab", name="Text").click()
    lines = explorer.locator(".kx-status").inner_text()
    ours, frames = zip(*explorer.locator(".kx-scroller").evaluate(SCROLL), strict=True)
    yield f"  scrolling {lines}: our longest work, ms", max(ours), 50
    yield "  the 95th percentile of frames, ms", statistics.quantiles(frames, n=20)[-1], 50
    yield "  the longest frame, ms", max(frames), 150


def graph(lab, kind, setup, cell, most):
    """The best round counts. A busy server only adds time, and our own delays are in each."""
    print(kind)
    lab.run(setup)
    rounds = [list(figures(lab, cell, most)) for _ in range(3)]
    for same in zip(*rounds, strict=True):
        (label, best, bound), *_, (_, worst, _) = sorted(same, key=lambda figure: figure[1])
        yield f"{label} (worst {worst:.0f})", best, bound


def graphs(lab):
    lab.page.context.set_default_timeout(600_000)
    lab.run(SETUP)
    for layers, steps, most in (42, 5000, 1000), (415, 50_000, 3000):
        setup = f"loss, params, x = workloads['jax_transformer']({layers}, width=16)"
        yield from graph(lab, "layers", setup, LAYERED, most)
        yield from graph(lab, "flat", STEPS.format(steps), FLAT, most)


def sizes():
    cells = SETUP, "model, ids = workloads['distilgpt2']()", "%%trace\nmodel(ids).logits"
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.execute(notebook)  # which keeps the widgets' state, as JupyterLab does only if asked
    del notebook.cells[:-1]
    yield (
        "distilgpt2 in a notebook with widget state, kB",
        len(nbformat.writes(notebook)) / 1e3,
        500,
    )
    del notebook.metadata["widgets"]
    yield "  and without, kB", len(nbformat.writes(notebook)) / 1e3, 500
    bundle = (TESTS.parent / "kernelext/views/static").glob("explorer.*")
    yield "the bundle, with its styles, kB", sum(f.stat().st_size for f in bundle) / 1e3, 200


def main():
    browser = runpy.run_path(str(TESTS / "browser/conftest.py"))
    missed = False
    with tempfile.TemporaryDirectory() as home, browser["running_lab"](Path(home)) as lab:
        for label, value, most in itertools.chain(graphs(lab), sizes()):
            print(f"{label:64} {value:7.1f} (at most {most})", flush=True)
            missed |= value > most
    return missed


if __name__ == "__main__":
    sys.exit(main())
