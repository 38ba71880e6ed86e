"""Estimates how long the emulator takes over one of Inductor's kernels, without running it."""

import math
import re

from kernelext.model import Kernel

# Seconds for one thread, measured on two cores.
_STATEMENT, _ACCESS, _REDUCTION, _WELFORD_PEER = 1e-9, 8e-9, 1.5e-7, 6e-9


def seconds(kernel: Kernel, elements: int = 1) -> float:
    """`elements` stands for the size of a launch whose sizes are symbolic."""
    body = kernel.text[kernel.text.rfind("kernel void") :]
    threads = math.prod(kernel.launch.grid) if kernel.launch else elements
    group = math.prod(kernel.launch.group or (1,)) if kernel.launch else 1024
    rounds = max(map(int, re.findall(r"_cnt < (\d+)", body)), default=1)
    work = body.count(";") * _STATEMENT + len(re.findall(r"ptr\d+\[", body)) * _ACCESS
    # Each thread of a Welford reduction reads the values of all the others.
    across = (
        body.count("::threadgroup_") * _REDUCTION + body.count("_welford_") * group * _WELFORD_PEER
    )
    return threads * (rounds * work + across)
