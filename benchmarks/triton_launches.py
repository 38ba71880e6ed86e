"""How long a checked launch under `%%triton` takes, against Triton's bare interpreter.

Ours includes the trip to the helper process and back. The two take turns, so that both see the
same load on the machine. It exits with 1 if a target is missed.
"""

import statistics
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


def bare(cell, inputs):
    """Return the cell's names under TRITON_INTERPRET=1, with only the first candidate."""
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        source = cell.replace("%%triton", "import triton, triton.language as tl")
        names = dict(inputs)
        exec(compile(source, shell.compile.cache(source), "exec"), names)
    for value in names.values():
        if isinstance(value, triton.runtime.Autotuner):
            del value.configs[1:]
    return names


def timed(call, names):
    start = time.perf_counter()
    result = eval(call, names)
    return time.perf_counter() - start, result


def main():
    missed = False
    for label, (name, inputs, call) in CASES.items():
        cell = getattr(triton_kernels, name)
        run(cell + "pass;")
        exec(inputs, given := {"randn": torch.randn})
        theirs, ours = bare(cell, given), shell.user_ns | given
        pairs = [(timed(call, ours), timed(call, theirs)) for _ in range(ROUNDS + 1)][1:]
        torch.testing.assert_close(pairs[0][0][1], pairs[0][1][1], rtol=1e-2, atol=1e-2)
        checked, plain = (statistics.median(p[side][0] for p in pairs) for side in (0, 1))
        limit = f" (at most {MOST_SECONDS:g})" * (name == "MATMUL")
        print(
            f"{label:40} {checked:5.2f} s{limit:12}  bare {plain:5.2f} s  "
            f"ratio {checked / plain:.2f} (at most {MOST_RATIO})"
        )
        missed |= checked / plain > MOST_RATIO or (name == "MATMUL" and checked > MOST_SECONDS)
    return missed


if __name__ == "__main__":
    sys.exit(main())
