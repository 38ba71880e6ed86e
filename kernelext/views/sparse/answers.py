"""This module builds `%sparse`'s messages: a description, a summary and pieces of an array."""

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
from kernelext.views.sparse import messages
from kernelext.views.sparse.messages import CELLS, CLOSE, PAGE, Cell, Item, State, Summary, Tile
from kernelext.views.sparse.static import heading


def opening(layout: Layout) -> messages.Layout:
    """Return all that the first picture needs, without waiting for validation."""
    storage = layout._unchanged()
    pointers = None
    if isinstance(storage, Compressed) and storage.pointers:
        each, count = storage.offsets.shape[1], storage.offsets.size
        pointers = messages.Pointers(storage.pointers.name, storage.line, each, count)
    axes: list[messages.Axes] = ["none", "column", "both"]
    return messages.Layout(
        label=layout.label,
        heading=heading(layout),
        note=layout.note,
        rows=storage.rows,
        columns=storage.columns,
        planes=storage.plane_shape,
        axes="row" if storage.upright else axes[min(2, len(storage.axes))],
        signed=not storage.n_dense and "complex" not in layout.dtype,
        block=storage.block,
        by_column=storage.by_column,
        slot_shape=storage.slot_shape,
        batch_axes=len(storage.plane_shape) if isinstance(storage, Dense) else storage.n_batch,
        buffers=[buffer.name for buffer in (*storage.indices, storage.data)],
        pointers=pointers,
        tile=_tile(layout, storage.whole),
    )


def summary(layout: Layout) -> Summary:
    """Return validation's findings and charts, and the first page of each buffer."""
    slots, pointers = _slots(layout, 0), _pointers(layout._storage, 0)
    return Summary(layout._problems, layout._charts, layout._table, slots, pointers)


def answer(layout: Layout, want: Sequence[Any]) -> object:
    storage = layout._unchanged()
    match want:
        case []:
            whole = opening(layout)
            whole.summary = summary(layout)
            return whole
        case ["tile", *window]:
            return _tile(layout, Window(*window))
        case ["nearest", *window]:
            return layout._picture.nearest(Window(*window))
        case ["slots", page]:
            return _slots(layout, page * PAGE)
        case ["pointers", page]:
            return _pointers(storage, page * PAGE)
    raise ValueError(f"expected a tile, the nearest entry, slots or pointers, got {want!r}")


def _tile(layout: Layout, window: Window) -> Tile:
    top, left, height, width, counts = layout._picture.tile(window, CELLS)
    close = max(window.bottom - window.top, window.right - window.left) <= CLOSE
    cells = _cells(layout, window) if close else None
    flat = counts.ravel().tolist()
    return Tile(window.plane, top, left, (height, width), counts.shape, flat, cells)


def _cells(layout: Layout, window: Window) -> list[Cell]:
    storage, entries = layout._storage, layout._picture.close_up(window)
    values = storage.data.items[entries.slot]
    zero, strengths = storage.is_zero(entries.slot), strength(values)
    unsorted = layout._survey.is_unsorted(entries.slot)
    places = zip(entries.row.tolist(), entries.column.tolist(), strict=True)
    cells = []
    for (row, column), group in itertools.groupby(enumerate(places), lambda each: each[1]):
        at = [index for index, _ in group]
        total = float(strengths[at].sum())
        states: list[State] = ["duplicate"] if len(at) > 1 else []
        states += ["zero"] if zero[at].all() else []
        states += ["unsorted"] if unsorted[at].any() else []
        text = " + ".join(brief(values[i]) for i in at[:2]) + " + …" * (len(at) > 2)
        in_full = " + ".join(full(values[i]) for i in at) + " + …" * (len(at) == MOST_SLOTS)
        value = total if np.isfinite(total) else None
        cells.append(Cell(row, column, entries.slot[at].tolist(), text, in_full, value, states))
    return cells


def _slots(layout: Layout, start: int) -> list[Item]:
    storage, survey = layout._storage, layout._survey
    stop = min(start + PAGE, storage.slots)
    if start >= stop:
        return []
    slots, entries = np.arange(start, stop), storage.entries(start, stop)
    # A dense array stores every element, so none of its slots is padding or out of range.
    placed = np.isin(slots, entries.slot) | isinstance(storage, Dense)
    padding = ~placed & storage.is_padding(slots)
    states: dict[State, np.ndarray] = {
        "padding": padding,
        "out_of_range": ~placed & ~padding,
        "zero": storage.is_zero(slots) & placed,
        "duplicate": np.isin(slots, entries.slot[_is_duplicate(layout, entries)]),
        "unsorted": survey.is_unsorted(slots),
    }
    places = {entry[0]: entry[1:] for entry in zip(*(a.tolist() for a in entries), strict=True)}
    return [
        Item(
            texts=[full(b.items[slot // b.span]) for b in (*storage.indices, storage.data)],
            place=places.get(slot),
            states=[state for state, holds in states.items() if holds[slot - start]],
        )
        for slot in range(start, stop)
    ]


def _is_duplicate(layout: Layout, entries: Entries) -> np.ndarray:
    shared, keys = layout._survey.shared, layout._survey.keys.of(entries)
    return np.searchsorted(shared, keys, "right") > np.searchsorted(shared, keys)


def _pointers(storage: Storage, start: int) -> list[Item]:
    """Return a page of pointers, each with the range of slots that it leads to, if it has one."""
    if not (isinstance(storage, Compressed) and storage.pointers):
        return []
    pointers, rows = storage.pointers.items, []
    for at in range(start, min(start + PAGE, len(pointers))):
        batch, line = divmod(at, storage.offsets.shape[1])
        value, has_line = int(pointers[at]), line < storage.lines
        ends = storage.starts[batch * (storage.lines + 1) + line :][: 2 * has_line]
        wrong = value < pointers[at - 1] or value > storage.each if line else value != 0
        slots = [int(end) * storage.area for end in ends] or None
        rows.append(Item([str(value)], ["invalid"] if wrong else [], slots=slots))
    return rows
