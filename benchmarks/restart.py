"""How long an unchanged cell takes to lower after a restart, as a share of the first time.

Each round starts two real Jupyter kernels, one after the other, which share a new cache. It exits
with 1 if a median share is above 0.15.
"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from soak.kernel import Kernel

MOST, ROUNDS = 0.15, 5
SETUP = """
%load_ext kernelext
import time, jax, workloads
model, ids = workloads.distilgpt2()
loss, weights, tokens = workloads.jax_transformer()

def lowering(trace):
    start = time.perf_counter()
    assert trace.kernels
    return time.perf_counter() - start
"""
CELLS = {
    "distilgpt2 for h100": "%%trace -o t -t h100\nmodel(ids).logits;",
    "a JAX transformer's gradient for cpu": "%%trace -o t -t cpu\njax.grad(loss)(weights, tokens);",
}


def seconds(folder):
    with Kernel(Path(folder, "tmp"), Path(folder, "cache")) as kernel:
        kernel(SETUP)
        return [kernel(cell) or kernel.value("lowering(t)") for cell in CELLS.values()]


def main():
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(list(zip(seconds(folder), seconds(folder), strict=True)))
    shares = []
    for name, pairs in zip(CELLS, zip(*rounds, strict=True), strict=True):
        first, again = (statistics.median(each) for each in zip(*pairs, strict=True))
        shares.append(statistics.median(again / first for first, again in pairs))
        print(f"{name:38} first {first:5.2f} s  after a restart {again:5.2f} s  {shares[-1]:.2f}")
    return max(shares) > MOST


if __name__ == "__main__":
    sys.exit(main())
