"""Time to kernels, against the first release's. The two take turns, each time in a new process.

It needs a git checkout, and exits with 1 if a ratio is above 1.1.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from speed import CELL, SETUP

ROOT = Path(__file__).parents[1]
RELEASE, ROUNDS, MOST = "cb82bbb", 5, 1.1
DISTILGPT2 = f"""
import sys; sys.path.append({str(ROOT / "tests")!r})
import workloads
model, ids = workloads.distilgpt2()
%load_ext kernelext
"""
# In each process the first target is cold, and the second finds everything imported.
PROGRAMS = {
    "the three-line example": (SETUP, CELL, ("metal", "h100")),
    "distilgpt2": (DISTILGPT2, "\nmodel(ids).logits", ("h100", "cpu")),
}


def measure(name):
    from IPython.core.interactiveshell import InteractiveShell

    shell, (setup, cell, targets), times = InteractiveShell.instance(), PROGRAMS[name], {}
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell(setup).raise_error()
        for target in targets:
            start = time.perf_counter()
            shell.run_cell(f"%%kernels -o t -t {target}{cell}").raise_error()
            assert shell.user_ns["t"].kernels
            times[target] = time.perf_counter() - start
    assert sys.modules["kernelext"].__file__.startswith(os.environ["PYTHONPATH"])
    return times


def in_new_process(name, package):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "PYTHONPATH": str(package)}
        environment["KERNELEXT_CACHE"] = cache
        printed = subprocess.check_output([sys.executable, __file__, name], env=environment)
    return json.loads(printed.splitlines()[-1])


def main():
    archive = subprocess.check_output(["git", "archive", RELEASE, "kernelext"], cwd=ROOT)
    ratios = []
    with (
        tempfile.TemporaryDirectory() as released,
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
    ):
        tar.extractall(released, filter="data")
        for package in (released, ROOT):
            subprocess.run([sys.executable, "-m", "compileall", "-q", f"{package}/kernelext"])
        print("| | released | now | ratio |\n|---|---|---|---|")
        for name, (*_, targets) in PROGRAMS.items():
            rounds = [
                [in_new_process(name, each) for each in (released, ROOT)] for _ in range(ROUNDS)
            ]
            for target in targets:
                before, now = (statistics.median(r[at][target] for r in rounds) for at in (0, 1))
                ratios.append(now / before)
                print(f"| {name}, `{target}` | {before:.2f} s | {now:.2f} s | {ratios[-1]:.2f} |")
    return max(ratios) > MOST


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(main())
