"""This module builds the timeline's view of one event: a window of values, and a map of the Ref.

A Ref is drawn as a matrix: its last axis across, and all the others down.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelext.model.refs import Event, Refs
from kernelext.views.refs.digits import brief, full
from kernelext.views.refs.messages import Bins, Frame

ROWS, COLUMNS, VECTOR = 6, 8, 12  # the most in a window
WHOLE = 8  # rows: a Ref with no more shows them all
BINS = 64  # along each side of the map


def frame(refs: Refs, number: int, corner: Sequence[int] = ()) -> Frame:
    """Return an event's frame. Its window starts at `corner`, or else holds what was touched."""
    event = refs.events[number]
    shape = refs.lanes[event.ref].shape
    size = height, width = math.prod(shape[:-1]), shape[-1] if shape else 1
    elements = event.elements
    places = np.divmod(elements, width or 1)
    room = (ROWS if height > WHOLE else WHOLE, COLUMNS if height > 1 else VECTOR)
    rows, columns = (
        _window(places[axis], size[axis], room[axis], corner[axis] if corner else None)
        for axis in (0, 1)
    )
    window = (rows[:, None] * width + columns).tolist()
    counts = collections.Counter(elements[np.isin(elements, window)].tolist())
    sides = [_pick(event, shape, rows, columns, after) for after in (False, True)]
    fits = (len(rows), len(columns)) == size or not all(size)
    return Frame(
        index=event.index,
        touched=len(elements if event._selection.strided else np.unique(elements)),
        size=size,
        rows=rows.tolist(),
        labels=[", ".join(map(str, np.unravel_index(row, shape[:-1]))) for row in rows],
        columns=columns.tolist(),
        counts=[[counts[element] for element in row] for row in window],
        values=_spelled(sides[: 1 + (event.kind != "read")]),
        map=None if fits else _map(event, shape, size, places),
        blocks=list(event.turn.blocks.items()) if event.grid else [],
    )


def _spelled(sides: list[np.ndarray]) -> list[list[list[tuple[str, str]]]]:
    """Spell each side's values, briefly and in full."""
    briefs = [list(map(brief, *rows)) for rows in zip(*sides, strict=True)]
    return [
        [
            [(texts[at], full(value)) for texts, value in zip(*row, strict=True)]
            for row in zip(briefs, side, strict=True)
        ]
        for at, side in enumerate(sides)
    ]


def _window(touched: np.ndarray, size: int, room: int, start: int | None) -> np.ndarray:
    """Return the rows or columns to show: from `start`, or the first touched and those nearby."""
    room, marked = min(room, size), np.zeros(size, bool)
    marked[touched] = start is None
    chosen = np.flatnonzero(marked)[:room].tolist()
    if not chosen or chosen[-1] - chosen[0] < room:
        first = chosen[0] - (room - 1 - chosen[-1] + chosen[0]) // 2 if chosen else start or 0
        # Start at a multiple of `room` if possible, so that the window stays still during a loop.
        if chosen and chosen[0] // room == chosen[-1] // room:
            first = chosen[0] // room * room
        return np.arange(room) + max(0, min(first, size - room))
    near = (at + step for step in (0, 1, -1) for at in chosen if 0 <= at + step < size)
    return np.sort(list(dict.fromkeys(near))[:room])


def _pick(event: Event, shape: tuple[int, ...], rows: Any, columns: Any, after: bool) -> np.ndarray:
    if not (rows.size and columns.size):
        return np.zeros((rows.size, 0))
    leading = np.unravel_index(rows[:, None], shape[:-1]) if len(shape) > 1 else ()
    return event.values((*leading, columns[None]) if shape else (None, None), after=after)


def _map(event: Event, shape: tuple[int, ...], size: tuple[int, int], places: Any) -> Bins:
    """Return whether each bin was touched, and its first value's magnitude as a level, 0 to 9."""
    bins = [min(length, BINS if size[0] > 1 else 4 * BINS) for length in size]
    rows, columns = (-(-np.arange(n) * length // n) for n, length in zip(bins, size, strict=True))
    hit = np.zeros(bins, bool)
    hit[places[0] * bins[0] // size[0], places[1] * bins[1] // size[1]] = True
    sample = _pick(event, shape, rows, columns, after=True)
    if sample.dtype.names:
        sample = sample["key"][..., -1]
    with np.errstate(all="ignore"):
        sizes = np.abs(sample if sample.dtype.kind == "c" else sample.astype(np.float64))
        finite = np.isfinite(sizes)
        levels = np.ceil(9 * sizes / (sizes[finite].max(initial=0) or 1))
    codes = np.where(finite, levels + ord("0"), ord("?")).astype(np.uint8)
    return Bins(bins, codes.tobytes().decode(), (hit + np.uint8(ord("0"))).tobytes().decode())
