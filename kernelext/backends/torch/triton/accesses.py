"""This module judges each load and store of a compiled Triton kernel, from its warps' addresses."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelext.backends.torch.triton import addresses
from kernelext.backends.torch.triton.addresses import HUGE, MEMORY, Visit
from kernelext.backends.torch.triton.instructions import Instructions
from kernelext.backends.torch.triton.ttgir import Bits, Module, Operation, item_bytes
from kernelext.model import Access

SECTOR = 32  # bytes, the least that a request fetches
_MOST_REQUESTS = 64  # of one visit, evenly spread

_SINGLE = "All of a program's threads use one address."
_UNKNOWN = "Its addresses depend on loaded data, or on another value that isn't known here."
_UNSEEN = "It is masked off or isn't reached in the programs and iterations that were followed."
_LAYOUT = "Its threads have a layout that kernelext can't read."


class Traffic(NamedTuple):
    """Traffic is what some of a warp's requests take, in sectors."""

    fewest: int = 0  # if each one's bytes were all side by side
    taken: int = 0  # if addresses that aren't known to be close are far apart
    is_exact: bool = True  # whether all the distances are known
    gap: int = 0  # the usual distance from one run of neighbouring bytes to the next


def read(
    module: Module, code: Instructions, scalars: Mapping[str, int], grid: Sequence[int] | None
) -> list[tuple[Access, int]]:
    """Return each access, with the sectors that it took in the programs that were followed."""
    sizes = (*grid, 1, 1)[:3] if grid else ()
    last = tuple(max(size - 1, 0) for size in sizes) or (0, 0, 0)
    programs = dict.fromkeys([(0, 0, 0), tuple((at + 1) // 2 for at in last), last])
    sites = _sites([v for at in programs for v in addresses.visits(module, scalars, at, sizes)])
    # A concatenation reads each part in only some programs. The last one tried has any id.
    further = [tuple(at * seventh // 7 for at in last) for seventh in range(1, 7)]
    for at in [*dict.fromkeys(each for each in further if each not in programs), ()]:
        if unseen := [key for key, visits in sites.items() if not _any_active(visits)]:
            more = _sites(addresses.visits(module, scalars, at, sizes))
            sites |= {key: more[key] for key in unseen if key in more}
    found = [_judged(visits, module, code) for visits in sites.values()]
    return sorted(found, key=lambda each: each[0].line or 0)


def _sites(visits: Sequence[Visit]) -> dict[object, list[Visit]]:
    """Group visits by their call in the source, which pipelining and unrolling repeat."""
    sites: dict[object, list[Visit]] = collections.defaultdict(list)
    for visit in visits:
        sites[visit.operation.position, _how(visit.operation)[0], visit.buffers].append(visit)
    return sites


def _how(operation: Operation) -> tuple[str, str | None]:
    return MEMORY[operation.name.rpartition(".")[2]]


def _any_active(visits: Sequence[Visit]) -> bool:
    return any(visit.active.any() for visit in visits)


def _judged(visits: Sequence[Visit], module: Module, code: Instructions) -> tuple[Access, int]:
    operation, buffers = visits[0].operation, visits[0].buffers
    kind, via = _how(operation)
    where = operation.line, kind, next(iter(buffers)) if len(buffers) == 1 else None
    if via == "TMA":
        return Access(*where, None, *_of_tile(operation), via=via), 0
    width = code.width(kind, operation.position)
    is_single = all(len(np.unique(visit.addresses)) == 1 for visit in visits)
    if width is None and is_single:  # AMD's scalar unit loads these
        width = visits[0].item_bytes
    parts = []
    for visit in visits:
        if (bits := module.warp_bits(visit.operation)) is None:
            return Access(*where, width, None, _LAYOUT, via=via), 0
        parts.append(_traffic(visit, bits))
    fewest, taken = sum(part.fewest for part in parts), sum(part.taken for part in parts)
    if not taken:
        return Access(*where, width, None, _UNSEEN, via=via), 0
    is_exact = all(part.is_exact for part in parts)
    efficiency = fewest / taken
    if efficiency > 0.5:
        reason = _SINGLE if is_single else "A warp's addresses lie side by side."
        if efficiency < 1:
            reason = (
                f"A warp uses {'at least ' * (not is_exact)}{efficiency:.0%} of what it fetches."
            )
        return Access(*where, width, True, reason, efficiency if is_exact else None, via), taken
    if not is_exact:
        return Access(*where, width, None, _UNKNOWN, via=via), fewest
    gap = max(parts, key=lambda part: part.taken).gap
    reason = (
        f"A warp's addresses are {gap:,} bytes apart, so it uses {efficiency:.0%} of the memory "
        "that it touches."
    )
    return Access(*where, width, False, reason, efficiency, via), taken


def _of_tile(operation: Operation) -> tuple[bool | None, str]:
    tile = re.search(r"tensordesc<(?:tensor<)?((?:\d+x)+)(\w+)", operation.types)
    assert tile, operation.types
    row = int(tile[1].split("x")[-2]) * item_bytes(tile[2])
    reason = f"The copy engine moves a whole tile, in rows of {row:,} bytes."
    return row > SECTOR // 2 or None, reason


def _traffic(visit: Visit, bits: Bits) -> Traffic:
    """Split a visit into its warps' requests, and count their sectors."""
    # Give each bit of each index an axis, and move those that vary within a warp to the end.
    lengths = [size.bit_length() - 1 for size in visit.addresses.shape]
    axes = [(d, bit) for d, length in enumerate(lengths) for bit in reversed(range(length))]
    # If every thread moves the whole tile, one element at a time, the tile is judged as one.
    bits = bits.intersection(axes) or set(axes)
    order = sorted(range(len(axes)), key=lambda at: axes[at] in bits)
    together = 2 ** len(bits)
    requests, flags = (
        each.reshape([2] * len(axes)).transpose(order).reshape(-1, together)
        for each in (visit.addresses, visit.active)
    )
    rows = np.flatnonzero(flags.any(axis=1))
    stride = math.ceil(len(rows) / _MOST_REQUESTS) | 1  # an odd one visits every kind of row
    fewest = taken = 0
    gaps: collections.Counter[int] = collections.Counter()
    for row in rows[::stride]:
        starts = np.unique(requests[row][flags[row]]).tolist()
        fewest += math.ceil(len(starts) * visit.item_bytes / SECTOR)
        # A pointer's alignment isn't known, so each stretch is taken to start a sector.
        first = run = previous = starts[0]
        for start in starts[1:]:
            if start - previous > visit.item_bytes:
                gaps[start - run] += 1
                run = start
            if start - previous >= SECTOR:
                taken, first = taken + (previous - first) // SECTOR + 1, start
            previous = start
        taken += (previous - first) // SECTOR + 1
    usual = gaps.most_common(1)[0][0] if gaps else 0
    return Traffic(fewest * stride, taken * stride, all(gap < HUGE for gap in gaps), usual)
