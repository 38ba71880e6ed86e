"""Estimates how long a Triton kernel takes to interpret, from its text alone."""

import math
import re

from kernelext.model import Kernel


def seconds(kernel: Kernel, elements: int | None = None) -> float:
    hints = re.search(r"size_hints=\{(.*?)\}", kernel.text)
    size = math.prod(map(int, re.findall(r": (\d+)", hints[1]))) if hints else elements or 1
    return 0.02 + 2e-9 * size * len(re.findall(r"^ +(?:tmp|tl\.)", kernel.text, re.MULTILINE))
