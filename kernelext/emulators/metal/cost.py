"""This module estimates how long one of Inductor's Metal kernels takes to emulate."""

import math
import re

from kernelext.model import Kernel

# These are the seconds that each takes one thread, measured on two cores.
_STATEMENT, _ACCESS, _REDUCTION = 1e-9, 8e-9, 1.5e-7
# In a Welford reduction that isn't given the thread's index, each thread reads all the others'.
_PEER = {"reduce": 6e-9, "combine": 3.6e-8}
_ALL_PEERS = re.compile(r"threadgroup_welford_(reduce|combine)\(\w+, [^,]*;")


def seconds(kernel: Kernel, elements: int = 1) -> float:
    """Estimate one launch. `elements` stands for the size of one whose sizes are symbolic."""
    body = kernel.text[kernel.text.rfind("kernel void") :]
    threads = math.prod(kernel.launch.grid) if kernel.launch else elements
    group = math.prod(kernel.launch.group or (1,)) if kernel.launch else 1024
    rounds = max(map(int, re.findall(r"_cnt < (\d+)", body)), default=1)
    work = body.count(";") * _STATEMENT + len(re.findall(r"ptr\d+\[", body)) * _ACCESS
    across = body.count("::threadgroup_") * _REDUCTION
    across += group * sum(_PEER[name] for name in _ALL_PEERS.findall(body))
    return threads * (rounds * work + across)
