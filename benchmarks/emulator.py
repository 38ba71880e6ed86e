"""How long emulated kernels take, called as a user calls them, once they are built.

Each time includes the trip to the helper process and back. It exits with 1 if a target is missed.
"""

import statistics
import sys
import time

import torch
from IPython.core.interactiveshell import InteractiveShell

ROUNDS = 45
CELL = """%%metal -o shader
#include <c10/metal/reduction_utils.h>
using namespace metal;

kernel void pointwise(device float* out, constant float* x, constant float* y,
                      uint i [[thread_position_in_grid]]) {
    out[i] = x[i] * y[i] / (1 + precise::exp(-x[i]));
}

// As Inductor writes it: a thread for each element, and two reductions across a threadgroup.
kernel void softmax(device float* out, constant float* x, uint i [[thread_position_in_grid]],
                    uint t [[thread_position_in_threadgroup]]) {
    threadgroup float highs[32], sums[32];
    float e = precise::exp(x[i] - c10::metal::threadgroup_max(highs, x[i], t, 1024));
    out[i] = e / c10::metal::threadgroup_sum(sums, e, t, 1024);
};"""


def times(kernel, count, reference):
    taken = []
    for _ in range(ROUNDS):
        out, inputs = torch.zeros(1024, 1024), torch.randn(count, 1024, 1024)
        start = time.perf_counter()
        kernel(out, *inputs)
        taken.append(time.perf_counter() - start)
        torch.testing.assert_close(out, reference(*inputs))
    return taken


def check_times(shell):
    """All of a check: tracing, the eager run, Triton's interpreter and the comparison."""
    shell.run_cell("import torch").raise_error()
    taken = []
    for _ in range(ROUNDS):
        shell.user_ns["x"] = torch.randn(64, 1000)
        start = time.perf_counter()
        shell.run_cell("c = %check -t h100 x.softmax(1)").raise_error()
        taken.append(time.perf_counter() - start)
        assert shell.user_ns["c"].ok
    return taken


def main():
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext kernelext").raise_error()
    shell.run_cell(CELL).raise_error()
    shader = shell.user_ns["shader"]
    if not shader.emulated:
        print("With an Apple GPU, %%metal doesn't use the emulator.")
        return False
    missed = False
    for label, most, taken in (
        (
            "Metal pointwise, 1M elements",
            50,
            times(shader.pointwise, 2, lambda x, y: x * y * x.sigmoid()),
        ),
        ("Metal softmax, 1024x1024", 1000, times(shader.softmax, 1, lambda x: x.softmax(1))),
        ("Triton softmax, 64x1000", 10_000, check_times(shell)),
    ):
        median = 1e3 * statistics.median(taken)
        print(
            f"{label:28} median {median:4.0f} ms (at most {most})   "
            f"first {1e3 * taken[0]:.0f}, best {1e3 * min(taken):.0f}, worst {1e3 * max(taken):.0f}"
        )
        missed |= median > most
    return missed


if __name__ == "__main__":
    sys.exit(main())
