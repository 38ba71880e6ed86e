"""This module notes on one of Inductor's kernels what a real GPU would decide by timing."""

import dataclasses
import re

from kernelext.model import Kernel
from kernelext.model.work import ITEM_BYTES, Product

_PRODUCTS = re.compile(r"(add|b)?mm")
_PADDING = "On the GPU, Inductor pads its sizes to a multiple of 16 bytes if that proves faster."
_TIMED = "The GPU times {} candidates and keeps the fastest. This is the first Triton template."
_BESIDE = (
    "Other kernels may run meanwhile, so its time here is only what they wait for. "
    "The tab `collectives` has all of it."
)


def added(kernel: Kernel, may_pad: bool) -> Kernel:
    notes = [_TIMED.format(len(kernel.choices))] * bool(kernel.choices)
    notes += [_BESIDE] * bool(kernel.eager and kernel.work and kernel.work.exchange)
    if may_pad and kernel.work and (kernel.choices or _PRODUCTS.fullmatch(kernel.name)):
        notes += [_PADDING] * any(map(_is_odd, kernel.work.parts))
    return dataclasses.replace(kernel, notes=tuple(notes)) if notes else kernel


def _is_odd(part: object) -> bool:
    if not isinstance(part, Product):
        return False
    sizes = part.m, part.n, part.k
    # Inductor leaves alone a product that is bound by memory, as any small one is.
    return min(sizes) >= 32 and any(size * ITEM_BYTES[part.precision] % 16 for size in sizes)
