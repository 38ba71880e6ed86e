"""What the layout widget is sent: a description, a summary, and pieces of the array on request."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelext.model.sparse.compressed import Compressed
from kernelext.model.sparse.direct import Dense
from kernelext.model.sparse.layout import Layout
from kernelext.model.sparse.picture import MOST_SLOTS
from kernelext.model.sparse.storage import Entries, Storage, Window
from kernelext.model.sparse.values import brief, full, strength
from kernelext.views.sparse.static import heading
from kernelext.views.trace.messages import Json

CELLS = 400  # along a side of a tile
CLOSE = 72  # a window no larger than this has its entries listed
PAGE = 128  # slots or pointers


def opening(layout: Layout) -> Json:
    """All that the first picture needs. It doesn't wait for validation."""
    storage = layout._unchanged()
    pointers: Json | None = None
    if isinstance(storage, Compressed) and storage.pointers:
        pointers = {"name": storage.pointers.name, "line": storage.line}
        pointers |= {"each": storage.offsets.shape[1], "count": storage.offsets.size}
    return {
        "label": layout.label,
        "heading": heading(layout),
        "rows": storage.rows,
        "columns": storage.columns,
        "planes": storage.plane_shape,
        "axes": "row" if storage.upright else ["none", "column", "both"][min(2, len(storage.axes))],
        "signed": not storage.n_dense and "complex" not in layout.dtype,
        "block": storage.block,
        "byColumn": storage.by_column,
        "slotShape": storage.slot_shape,
        "batchAxes": storage.n_batch
        if not isinstance(storage, Dense)
        else len(storage.plane_shape),
        "buffers": [buffer.name for buffer in (*storage.indices, storage.data)],
        "pointers": pointers,
        "tile": _tile(layout, storage.whole),
    }


def summary(layout: Layout) -> Json:
    """What validation adds, and the first page of each buffer."""
    return {
        "findings": [problem._asdict() for problem in layout._problems],
        "charts": layout._charts,
        "times": layout._table,
        "slots": _slots(layout, 0),
        "pointers": _pointers(layout._storage, 0),
    }


def answer(layout: Layout, want: Sequence[Any]) -> Any:
    storage = layout._unchanged()
    match want:
        case []:
            return {**opening(layout), "summary": summary(layout)}
        case ["tile", *window]:
            return _tile(layout, Window(*window))
        case ["nearest", *window]:
            return layout._picture.nearest(Window(*window))
        case ["slots", page]:
            return _slots(layout, page * PAGE)
        case ["pointers", page]:
            return _pointers(storage, page * PAGE)
    raise ValueError(f"expected a tile, the nearest entry, slots or pointers, got {want!r}")


def _tile(layout: Layout, window: Window) -> Json:
    top, left, height, width, counts = layout._picture.tile(window, CELLS)
    close = max(window.bottom - window.top, window.right - window.left) <= CLOSE
    return {
        "plane": window.plane,
        "top": top,
        "left": left,
        "cell": (height, width),
        "shape": counts.shape,
        "counts": counts.ravel().tolist(),
        "cells": _cells(layout, window) if close else None,
    }


def _cells(layout: Layout, window: Window) -> list[Json]:
    storage, entries = layout._storage, layout._picture.close_up(window)
    values = storage.data.items[entries.slot]
    zero, strengths = storage.is_zero(entries.slot), strength(values)
    unsorted = layout._survey.is_unsorted(entries.slot)
    places = zip(entries.row.tolist(), entries.column.tolist(), strict=True)
    cells = []
    for (row, column), group in itertools.groupby(enumerate(places), lambda each: each[1]):
        at = [index for index, _ in group]
        total = float(strengths[at].sum())
        states = {"duplicate": len(at) > 1, "zero": zero[at].all(), "unsorted": unsorted[at].any()}
        cells.append(
            {
                "row": row,
                "column": column,
                "slots": entries.slot[at].tolist(),
                "text": " + ".join(brief(values[i]) for i in at[:2]) + " + …" * (len(at) > 2),
                "full": " + ".join(full(values[i]) for i in at) + " + …" * (len(at) == MOST_SLOTS),
                "value": total if np.isfinite(total) else None,
                "states": [state for state, holds in states.items() if holds],
            }
        )
    return cells


def _slots(layout: Layout, start: int) -> list[Json]:
    storage, survey = layout._storage, layout._survey
    stop = min(start + PAGE, storage.slots)
    if start >= stop:
        return []
    slots, entries = np.arange(start, stop), storage.entries(start, stop)
    placed = np.isin(slots, entries.slot)
    padding = ~placed & storage.is_padding(slots) & (not isinstance(storage, Dense))
    states = {
        "padding": padding,
        "out_of_range": ~placed & ~padding & (not isinstance(storage, Dense)),
        "zero": storage.is_zero(slots) & (placed | isinstance(storage, Dense)),
        "duplicate": np.isin(slots, entries.slot[_shared(layout, entries)]),
        "unsorted": survey.is_unsorted(slots),
    }
    places = {slot: place for slot, *place in zip(*(a.tolist() for a in entries), strict=True)}
    return [
        {
            "texts": [full(b.items[slot // b.span]) for b in (*storage.indices, storage.data)],
            "place": places.get(slot),
            "states": [state for state, holds in states.items() if holds[slot - start]],
        }
        for slot in range(start, stop)
    ]


def _shared(layout: Layout, entries: Entries) -> np.ndarray:
    shared, keys = layout._survey.shared, layout._survey.keys.of(entries)
    return np.searchsorted(shared, keys, "right") > np.searchsorted(shared, keys)


def _pointers(storage: Storage, start: int) -> list[Json]:
    """Each with the slots that it leads to, as far as there are any."""
    if not (isinstance(storage, Compressed) and storage.pointers):
        return []
    pointers, rows = storage.pointers.items, []
    for at in range(start, min(start + PAGE, len(pointers))):
        batch, line = divmod(at, storage.offsets.shape[1])
        value, has_line = int(pointers[at]), line < storage.lines
        ends = storage.starts[batch * (storage.lines + 1) + line :][: 2 * has_line]
        wrong = value < pointers[at - 1] or value > storage.each if line else value != 0
        rows.append(
            {
                "texts": [str(value)],
                "slots": [int(end) * storage.area for end in ends] or None,
                "states": ["invalid"] * bool(wrong),
            }
        )
    return rows
