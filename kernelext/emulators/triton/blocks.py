"""This module enlarges block sizes, as interpreting a small block costs as much as a large one."""

import math
import re

ELEMENTS = 1 << 18  # in one block; with more, it gets no faster
# The axes go innermost first. A kernel with one of these grids is right for any power of two.
AXES = ("r1_", "r0_", "x", "y", "z")
_GRIDS = re.compile(r"'grid_type': '(Grid[123]D|Grid2DWithYZOverflow|SplitScanGrid)'")
_TIED_TO_ITS_SIZES = re.compile(r"tl\.(dot|make_block_ptr|make_tensor_descriptor)\(")


def can_grow(text: str) -> bool:
    return bool(_GRIDS.search(text)) and not _TIED_TO_ITS_SIZES.search(text)


def fixed(text: str) -> dict[str, int]:
    """Return the block sizes that the kernel's text sets itself."""
    found = re.findall(r"^ +(\w*BLOCK): tl.constexpr = (\d+)$", text, re.MULTILINE)
    return {name: int(size) for name, size in found}


def enlarged(text: str, blocks: dict[str, int], lengths: dict[str, int]) -> dict[str, int]:
    """Grow the GPU's `blocks`, such as XBLOCK, to suit the axes' `lengths`, such as xnumel.

    An axis that the card takes in several steps still takes two, so that what one program or
    iteration leaves to the next is checked.
    """
    if not can_grow(text):
        return blocks
    grown = dict(blocks)
    for axis in AXES:
        name, length = f"{axis.upper()}BLOCK", lengths.get(f"{axis}numel", 0)
        if name not in grown:
            continue
        # Inductor leaves the mask out if it knows that its own largest block divides the length.
        is_masked = re.search(rf"{axis}mask = {axis}_?index < {axis}numel", text)
        while (
            2 * grown[name] < length
            and (is_masked or length % (2 * grown[name]) == 0)
            and math.prod((fixed(text) | grown).values()) < ELEMENTS
        ):
            grown[name] *= 2
    return grown
