"""How long `%%kernels` keeps you waiting for distilgpt2, in JupyterLab and headless Chromium.

It exits with 1 if its first picture takes over 1.25 of `%%trace`'s, or two targets take over 1.4
of one. The first round starts the helper processes, and is given apart.
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from drawn import wait_for

TESTS = Path(__file__).parents[1] / "tests"
ROUNDS = 15
SETUP = f"""%load_ext kernelext
import gc, runpy
from kernelext.support import caches
model, ids = runpy.run_path({str(TESTS / "workloads.py")!r})["distilgpt2"]()"""
MAGICS = ("%%trace -t h100", "%%kernels -t h100", "%%kernels -t h100 -t a100")
LOOP = [sys.executable, "-c", "for i in range(5_000_000): str(i)"]


def loops(count):
    """Time plain loops side by side. A shared server's two cores don't always do twice the work."""
    start = time.perf_counter()
    for process in [subprocess.Popen(LOOP) for _ in range(count)]:
        process.wait()
    return time.perf_counter() - start


def seconds(lab, magic):
    """Return the time to the first picture, and to the end of the cell."""
    lab.clear()
    lab.run("caches.clear_all(); gc.collect();")
    start = time.perf_counter()
    cell = lab.start(f"{magic}\nmodel(ids).logits")
    wait_for(cell, ".kx-box, .kx-kernel")
    picture = time.perf_counter() - start
    lab.page.evaluate("async () => { await window.running }")
    return picture, time.perf_counter() - start


def main():
    os.environ["KERNELEXT_KEEP_LOWERED"] = "0"  # or a second round would lower nothing
    browser = runpy.run_path(str(TESTS / "browser/conftest.py"))
    with tempfile.TemporaryDirectory() as home, browser["running_lab"](Path(home)) as lab:
        lab.page.context.set_default_timeout(300_000)
        lab.run(SETUP)
        first, *rounds = ([seconds(lab, each) for each in MAGICS] for _ in range(ROUNDS + 1))
    for magic, cold, later in zip(MAGICS, first, zip(*rounds, strict=True), strict=True):
        picture, end = (statistics.median(each) for each in zip(*later, strict=True))
        print(f"{magic:26} picture {picture:.1f} s, end {end:.1f} s (first round {cold[1]:.1f} s)")
    picture = statistics.median(kernels[0] / trace[0] for trace, kernels, _ in rounds)
    both = statistics.median(two[1] / one[1] for _, one, two in rounds)
    print(f"first picture against %%trace {picture:.2f}, two targets against one {both:.2f}")
    plain = statistics.median(loops(2) / loops(1) for _ in range(ROUNDS))
    print(f"for comparison, two plain Python loops against one {plain:.2f}")
    return picture > 1.25 or both > 1.4


if __name__ == "__main__":
    sys.exit(main())
