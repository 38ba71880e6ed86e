"""Estimates how long the emulator takes over one of Inductor's kernels, without running it."""

import math
import re

from kernelext.model import Kernel

# Seconds for one thread, measured on two cores.
_STATEMENT, _ACCESS, _REDUCTION = 1e-9, 8e-9, 1.5e-7
# Each thread of a Welford reduction reads the values of all the others. Seconds for each of those.
_PEER = {"threadgroup_welford_reduce": 6e-9, "threadgroup_welford_combine": 3.6e-8}


def seconds(kernel: Kernel, elements: int = 1) -> float:
    """`elements` stands for the size of a launch whose sizes are symbolic."""
    body = kernel.text[kernel.text.rfind("kernel void") :]
    threads = math.prod(kernel.launch.grid) if kernel.launch else elements
    group = math.prod(kernel.launch.group or (1,)) if kernel.launch else 1024
    rounds = max(map(int, re.findall(r"_cnt < (\d+)", body)), default=1)
    work = body.count(";") * _STATEMENT + len(re.findall(r"ptr\d+\[", body)) * _ACCESS
    across = body.count("::threadgroup_") * _REDUCTION
    across += group * sum(body.count(name) * each for name, each in _PEER.items())
    return threads * (rounds * work + across)
