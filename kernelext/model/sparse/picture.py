"""This module counts a window's entries in a grid of cells or, close up, lists them."""

import math
from typing import NamedTuple

import numpy as np

from kernelext.model.sparse.storage import Entries, Storage, Window

_OVERVIEW = 1024  # cells along a side, so that the first zooms read no slot
_WORTH_AN_OVERVIEW = 1_000_000  # slots
MOST_SLOTS = 8  # the most slots that are listed for one position


class Tile(NamedTuple):
    """A Tile's cells are aligned and a power of two in size, as unequal ones show false stripes."""

    top: int
    left: int
    height: int  # of a cell
    width: int
    counts: np.ndarray


class Picture:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._overview: tuple[int, Tile] | None = None

    def tile(self, window: Window, cells: int) -> Tile:
        """Cover the window with about `cells` cells along each side, or as few as half that."""
        window, height, width = _aligned(window, cells)
        whole = self._storage.whole._replace(plane=window.plane)
        whole, tallest, widest = _aligned(whole, _OVERVIEW)
        if self._storage.slots < _WORTH_AN_OVERVIEW or height < tallest or width < widest:
            return self._counted(window, height, width)
        if self._overview is None or self._overview[0] != window.plane:
            self._overview = window.plane, self._counted(whole, tallest, widest)
        _, top, bottom, left, right = window
        counts = self._overview[1].counts
        counts = counts[top // tallest : bottom // tallest, left // widest : right // widest]
        for axis, step in ((0, height // tallest), (1, width // widest)):
            starts = np.arange(0, counts.shape[axis], step)
            counts = np.add.reduceat(counts, starts, axis, counts.dtype)
        return Tile(top, left, height, width, counts)

    def close_up(self, window: Window) -> Entries:
        """Return the first few slots of each position in a small window."""
        kept = Entries(*np.zeros((4, 0), np.int64))
        for entries in self._storage.within(window):
            kept = Entries(*map(np.append, kept, entries))
            row, column = kept.row - window.top, kept.column - window.left
            cell = row * (window.right - window.left) + column
            order = np.argsort(cell, kind="stable")
            rank = np.arange(len(cell)) - np.searchsorted(cell[order], cell[order])
            kept = Entries(*(each[order[rank < MOST_SLOTS]] for each in kept))
        return kept

    def nearest(self, window: Window) -> int | None:
        """Return the slot of the entry that is nearest to the window's middle."""
        _, top, bottom, left, right = window
        best, slot = math.inf, None
        for entries in self._storage.within(window):
            down = (entries.row - top + 0.5) / (bottom - top) - 0.5
            distance = np.hypot(down, (entries.column - left + 0.5) / (right - left) - 0.5)
            if len(distance) and distance.min() < best:
                best, slot = distance.min(), int(entries.slot[distance.argmin()])
        return slot

    def _counted(self, window: Window, height: int, width: int) -> Tile:
        _, top, bottom, left, right = window
        shape = (bottom - top) // height, (right - left) // width
        counts = np.zeros(math.prod(shape), np.int32 if self._storage.slots < 2**31 else np.int64)
        for entries in self._storage.within(window):
            cell = (entries.row - top) >> height.bit_length() - 1
            cell *= shape[1]
            cell += (entries.column - left) >> width.bit_length() - 1
            np.add.at(counts, cell.astype(np.intp, copy=False), counts.dtype.type(1))
        return Tile(top, left, height, width, counts.reshape(shape))


def density(storage: Storage, bins: int, plane: int | None) -> np.ndarray:
    """Count the slots in each bin. Row `r` is in bin `r * bins // rows`; columns are alike."""

    def binned(index: np.ndarray, size: int) -> np.ndarray:
        if size * bins < 2**63:
            return index.astype(np.int64) * bins // size
        return np.searchsorted([-(-k * size // bins) for k in range(1, bins)], index, "right")

    counts = np.zeros(bins * bins, np.int64)
    every = (storage.entries(start, stop) for start, stop in storage.chunks())
    for e in every if plane is None else storage.within(storage.whole._replace(plane=plane)):
        np.add.at(counts, binned(e.row, storage.rows) * bins + binned(e.column, storage.columns), 1)
    return counts.reshape(bins, bins)


def _aligned(window: Window, cells: int) -> tuple[Window, int, int]:
    plane, top, bottom, left, right = window
    sides = bottom - top, right - left
    height, width = (1 << (max(0, n - 1) // cells).bit_length() for n in sides)
    top, left = top // height * height, left // width * width
    bottom, right = -(-bottom // height) * height, -(-right // width) * width
    return Window(plane, top, bottom, left, right), height, width
