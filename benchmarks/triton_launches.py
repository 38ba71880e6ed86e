"""How long a checked launch under `%%triton` takes, against Triton's bare interpreter.

Ours includes the trip to the helper process and back. The two take turns, so that both see the
same load on the machine. It exits with 1 if a target is missed.
"""

import functools
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import triton
from quiet_shell import run, shell

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import triton_kernels

ROUNDS = 5
MOST_SECONDS, MOST_RATIO = 2.0, 1.5
# Each case has a cell, its inputs and a call.
CASES = {
    "matmul, 512 x 512 x 512, float32": ("MATMUL", "a = randn(512, 512)", "matmul(a, a)"),
    "matmul, 512 x 512 x 512, float16": ("MATMUL", "a = randn(512, 512).half()", "matmul(a, a)"),
    "add, 100,000 elements": ("ADD", "a = randn(100_000)", "add(a, a)"),
    "softmax, 256 x 781": ("SOFTMAX", "a = randn(256, 781)", "softmax(a)"),
    "layer norm and its gradients, 128 x 500": (
        "LAYER_NORM",
        "a, w = randn(128, 500, requires_grad=True), randn(500)",
        "torch.autograd.grad(LayerNorm.apply(a, w, w), a, a)[0]",
    ),
    "attention, 4 heads of 250 x 64": (
        "ATTENTION",
        "a = randn(1, 4, 250, 64)",
        "attention(a, a, a, True)",
    ),
}


@functools.cache
def prepared(label):
    """Return a case's names: under `%%triton`, or in the other process with its first candidate."""
    name, inputs, _ = CASES[label]
    cell, names = getattr(triton_kernels, name), {"randn": torch.randn}
    torch.manual_seed(0)
    exec(inputs, names)
    if not triton.knobs.runtime.interpret:
        run(cell + "pass;")
        return shell.user_ns | names
    source = cell.replace("%%triton", "import triton, triton.language as tl")
    exec(compile(source, shell.compile.cache(source), "exec"), names)
    for value in names.values():
        if isinstance(value, triton.runtime.Autotuner):
            del value.configs[1:]
    return names


def timed(label):
    names, start = prepared(label), time.perf_counter()
    result = eval(CASES[label][2], names)
    return time.perf_counter() - start, result.double().square().sum().item()


def main():
    # Triton reads this as it is imported, so its bare interpreter needs a process of its own.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def bare(label):
        print(label, file=process.stdin, flush=True)
        return [*map(float, process.stdout.readline().split())]

    run("%load_ext kernelext")
    missed = False
    for label, (name, _, _) in CASES.items():
        pairs = [(timed(label), bare(label)) for _ in range(ROUNDS + 1)][1:]
        assert math.isclose(pairs[0][0][1], pairs[0][1][1], rel_tol=1e-3)
        checked, plain = (statistics.median(p[side][0] for p in pairs) for side in (0, 1))
        limit = f" (at most {MOST_SECONDS:g})" * (name == "MATMUL")
        print(
            f"{label:40} {checked:5.2f} s{limit:12}  bare {plain:5.2f} s  "
            f"ratio {checked / plain:.2f} (at most {MOST_RATIO})"
        )
        missed |= checked / plain > MOST_RATIO or (name == "MATMUL" and checked > MOST_SECONDS)
    process.communicate()
    return missed


if triton.knobs.runtime.interpret:
    for line in sys.stdin:
        print(*timed(line.strip()), flush=True)
else:
    sys.exit(main())
