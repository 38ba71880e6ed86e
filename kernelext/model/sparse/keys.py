"""This module numbers each position, and sorts those keys without holding them all at once."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from kernelext.model.sparse.storage import CHUNK, Entries, Storage

BLOCKS = (2, 3, 4, 8, 16, 32)
BAND = math.lcm(*BLOCKS)  # no block crosses a multiple of this


class Keys:
    """Keys ascend along each line, which is a row or, in a format stored by column, a column."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        sides = (storage.rows, storage.columns)
        lines, self.width = sides[::-1] if storage.by_column else sides
        self.lines = -(-lines // BAND) * BAND  # in a plane
        self.end = storage.planes * self.lines * self.width
        # Python's integers are slow, but an array with that many positions has few entries.
        self.dtype = np.dtype(np.int64 if self.end < 2**62 else object)

    def of(self, entries: Entries) -> np.ndarray:
        _, plane, line, minor = entries
        line, minor = (minor, line) if self.storage.by_column else (line, minor)
        line = line.astype(self.dtype, copy=False)
        if self.storage.planes > 1:
            line = line + plane.astype(self.dtype, copy=False) * self.lines
        keys: np.ndarray = line * self.width
        keys += minor.astype(self.dtype, copy=False)
        return keys

    def of_blocks(self, entries: Entries) -> np.ndarray:
        """Return the key of each entry's block, which ascends if the indices are sorted."""
        height, width = self.storage.block
        return self.of(entries._replace(row=entries.row // height, column=entries.column // width))

    def floor(self, start: int, stop: int) -> int:
        """Return a lower bound on the keys of this chunk."""
        if not (box := self.storage.box(start, stop)):
            return self.end
        plane, last_plane, *sides = box
        line, last_line, minor, _ = sides[2:] + sides[:2] if self.storage.by_column else sides
        if plane < last_plane:
            return plane * self.lines * self.width
        return (plane * self.lines + line) * self.width + minor * (line == last_line)


class Sorter:
    """A Sorter takes each chunk's keys, and yields them in order once nothing can precede them.

    So it holds little of a CSR matrix, and all of a shuffled COO one. The keys come doubled,
    because the survey keeps a flag in their lowest bit.
    """

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        chunks = list(keys.storage.chunks())[::-1]
        later = itertools.accumulate(itertools.starmap(keys.floor, chunks), min, initial=keys.end)
        self._limits = {start: limit for (start, _), limit in zip(chunks, later, strict=False)}
        self._held = np.zeros(0, keys.dtype)
        self._left = 0

    def add(self, start: int, doubled: np.ndarray) -> Iterator[np.ndarray]:
        held, limit = self._held, self._limits[start]
        held.resize(len(held) + len(doubled), refcheck=False)  # in place, so never held twice
        held[-len(doubled) :] = doubled
        # Waiting until there is twice as much keeps the total of sorting near one sort's.
        if limit < self._keys.end and (limit == 0 or len(held) < 2 * self._left):
            return
        if (held[1:] < held[:-1]).any():
            held.sort()
        ready = int(np.searchsorted(held, 2 * limit))
        ready *= 2 * ready >= len(held)  # else copying the rest would cost more than it frees
        yield from (held[at : min(at + CHUNK, ready)] for at in range(0, ready, CHUNK))
        self._held = held[ready:].copy() if ready else held
        self._left = len(self._held)


def distinct(ascending: np.ndarray) -> np.ndarray:
    return ascending[np.append(True, ascending[1:] != ascending[:-1])[: len(ascending)]]
