"""`%%refs` on 10,000 events: recording, memory, and a step in JupyterLab.

It exits with 1 if a target is missed.
"""

import runpy
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import kernelext
from kernelext.views.messages import pack
from kernelext.views.refs import static, widget

CELL = """%%refs
counts = jax.new_ref(jnp.zeros((1000, 1000), int))
def add(i, _):
    counts[i % 1000, i * i % 997] += 1
jax.lax.fori_loop(0, 5000, add, None)
jax.freeze(counts)"""
# From moving the slider until the frame after that event's values are in the page.
STEP = """async (view, event) => {
  const [slider, detail] = ["[type=range]", ".kx-detail"].map((s) => view.querySelector(s));
  const start = performance.now();
  slider.value = event;
  slider.dispatchEvent(new Event("input"));
  do await new Promise(requestAnimationFrame); while (detail.dataset.event !== `${event}`);
  return performance.now() - start;
}"""


def looped(counts):
    def add(i, _):
        counts[i % 1000, i * i % 997] += 1

    jax.lax.fori_loop(0, 5000, add, None)


def unrolled(counts):
    for i in range(5000):
        counts[i % 1000, i * i % 997] += 1


def matmul(x):
    def kernel(a_ref, b_ref, o_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

        o_ref[...] += a_ref[...] @ b_ref[...]

    maps = (lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j))
    *inputs, output = (pl.BlockSpec((128, 128), index_map) for index_map in maps)
    return pl.pallas_call(kernel, x, grid=(16, 16, 16), in_specs=inputs, out_specs=output)(x, x)


def shown(function, argument):
    """All that the kernel does for the first view."""
    refs = kernelext.refs(function, argument)
    return refs, len(pack(widget.opening(refs))) + len(static.refs_html(refs))


def seconds(function, argument):
    taken = []
    for _ in range(3):
        start = time.perf_counter()
        shown(function, argument)
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def steps():
    """Median milliseconds for the next event, and for one far away."""
    browser = runpy.run_path(str(Path(__file__).parents[1] / "tests/browser/conftest.py"))
    with tempfile.TemporaryDirectory() as home, browser["running_lab"](Path(home)) as lab:
        lab.run("%load_ext kernelext\nimport jax, jax.numpy as jnp")
        view = lab.explore(CELL)
        walks = range(5000, 5040), [n * 3779 % 10_000 for n in range(1, 41)]
        return [statistics.median(view.evaluate(STEP, n) for n in walk) for walk in walks]


def main():
    counts = jax.new_ref(jnp.zeros((1000, 1000), int))
    rows = [
        ("10,000 events of a loop, s", seconds(looped, counts), 2),
        ("the same, unrolled by Python, s", seconds(unrolled, counts), 10),
        ("16,640 events of a matmul, s", seconds(matmul, jnp.ones((2048, 2048))), 10),
    ]
    tracemalloc.start()
    refs, sent = shown(looped, counts)
    assert len(refs.events) == 10_000
    rows += [
        ("kept, of a 4 MB Ref, MB", tracemalloc.get_traced_memory()[0] / 1e6, 50),
        ("sent to the browser, kB", sent / 1e3, 200),
    ]
    tracemalloc.stop()
    near, far = steps()
    rows += [("a step, ms", near, 100), ("a jump, ms", far, 100)]
    for label, value, most in rows:
        print(f"{label:32} {value:6.1f} (at most {most})")
    return any(value > most for _, value, most in rows)


if __name__ == "__main__":
    sys.exit(main())
