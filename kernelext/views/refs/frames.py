"""What the widget shows of one event: a window of values, and a map of the whole Ref.

A Ref is drawn as a matrix: its last axis across, and all the others down.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelext.model.refs import Event, Refs
from kernelext.model.wire import Json
from kernelext.views.refs import words

ROWS, COLUMNS, VECTOR = 6, 8, 12  # the most in a window
BINS = 64  # along each side of the map


def frame(refs: Refs, number: int, corner: Sequence[int] = ()) -> Json:
    """The window holds what was touched, or else starts at `corner`."""
    event = refs.events[number]
    shape = refs.lanes[event.ref].shape
    height, width = math.prod(shape[:-1]), shape[-1] if shape else 1
    elements = event.elements
    touched = np.bincount(elements, minlength=height * width).reshape(height, width)
    room = (ROWS, COLUMNS) if height > 1 else (1, VECTOR)
    along: Any = touched.any(1), touched.any(0)
    rows, columns = (
        _window(along[axis], room[axis], corner[axis] if corner else None) for axis in (0, 1)
    )
    sides = [_pick(event, shape, rows, columns, after) for after in (False, True)]
    distinct = int(np.count_nonzero(touched))
    fits = (len(rows), len(columns)) == (height, width)
    return {
        "index": event.index,
        "touched": distinct,
        "size": [height, width],
        "rows": rows.tolist(),
        "labels": [", ".join(map(str, np.unravel_index(row, shape[:-1]))) for row in rows],
        "columns": columns.tolist(),
        "counts": touched[np.ix_(rows, columns)].tolist(),
        "values": [
            [[[words.brief(value), words.full(value)] for value in row] for row in side]
            for side in sides[: 1 + (event.kind != "read")]
        ],
        "map": None if fits or not touched.size else _map(event, shape, touched),
        "blocks": list(event.turn.blocks.items()) if event.grid else [],
    }


def _window(touched: np.ndarray, room: int, start: int | None) -> np.ndarray:
    """The first that were touched, filled up with their neighbours."""
    room = min(room, touched.size)
    chosen = [] if start is not None else np.flatnonzero(touched)[:room].tolist()
    if not chosen or chosen[-1] - chosen[0] < room:
        first = chosen[0] - (room - 1 - chosen[-1] + chosen[0]) // 2 if chosen else start or 0
        # Whole pages where they will do, so that stepping through a loop keeps the window still.
        if chosen and chosen[0] // room == chosen[-1] // room:
            first = chosen[0] // room * room
        return np.arange(room) + max(0, min(first, touched.size - room))
    near = (at + step for step in (0, 1, -1) for at in chosen if 0 <= at + step < touched.size)
    return np.sort(list(dict.fromkeys(near))[:room])


def _pick(event: Event, shape: tuple[int, ...], rows: Any, columns: Any, after: bool) -> np.ndarray:
    leading = np.unravel_index(rows[:, None], shape[:-1]) if len(shape) > 1 and rows.size else ()
    if not (rows.size and columns.size):
        return np.zeros((rows.size, 0))
    return event.values((*leading, columns[None]) if shape else (None, None), after=after)


def _map(event: Event, shape: tuple[int, ...], touched: np.ndarray) -> Json:
    """For each bin, whether any of it was touched, and its first value as a level from 0 to 9."""
    bins = [min(size, BINS if len(touched) > 1 else 4 * BINS) for size in touched.shape]
    rows, columns = (np.arange(n) * size // n for n, size in zip(bins, touched.shape, strict=True))
    hit = np.logical_or.reduceat(np.logical_or.reduceat(touched > 0, columns, 1), rows, 0)
    sample = _pick(event, shape, rows, columns, after=True)
    if sample.dtype.names:
        sample = sample["key"][..., -1]
    with np.errstate(all="ignore"):
        sizes = np.abs(sample if sample.dtype.kind == "c" else sample.astype(np.float64))
        finite = np.isfinite(sizes)
        levels = np.ceil(9 * sizes / (sizes[finite].max(initial=0) or 1))
    codes = np.where(finite, levels + ord("0"), ord("?")).astype(np.uint8)
    return {
        "bins": bins,
        "levels": codes.tobytes().decode(),
        "touched": (hit + np.uint8(ord("0"))).tobytes().decode(),
    }
