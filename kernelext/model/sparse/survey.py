"""A Survey is one pass over all the slots, which counts everything and trusts nothing."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from kernelext.model.sparse.blocks import Blocks
from kernelext.model.sparse.direct import Dense
from kernelext.model.sparse.keys import Keys, Sorter, distinct
from kernelext.model.sparse.storage import CHUNK, Entries, Storage
from kernelext.support import progress


@dataclass
class Tally:
    count: int = 0
    first: int | None = None  # a slot

    def add(self, slots: np.ndarray) -> None:
        self.count += len(slots)
        if self.first is None and len(slots):
            self.first = int(slots[0])


class Survey:
    def __init__(self, storage: Storage, all_blocks: bool = False) -> None:
        self.storage, self.keys = storage, Keys(storage)
        self.out_of_range, self.unsorted, self.zeros = Tally(), Tally(), Tally()
        self.padding = np.zeros(math.prod(storage.slot_shape[: storage.n_batch]), np.int64)
        self.placed = 0
        self.nnz = 0
        self.nonzeros = 0  # positions that hold something other than zero
        self.below = self.above = 0  # the farthest entries from the diagonal
        self.lengths: collections.Counter[int] = collections.Counter()  # of the non-empty rows
        self.blocks = Blocks(self.keys, all_blocks)
        self._shared: list[np.ndarray] = []
        self._descents: dict[int, np.ndarray] = {}  # a bit for each slot, by chunk
        self._last_rank = self._last_key = -1
        self._last_line = -1, 0  # and its length so far

        sorter = Sorter(self.keys)
        for start, stop in storage.chunks():
            progress.stop_if_cancelled()
            entries = storage.entries(start, stop)
            self._unplaced(start, stop, entries)
            if len(entries.slot):
                for doubled in sorter.add(start, self._in_stored_order(start, stop, entries)):
                    self._in_sorted_order(doubled)
        self.blocks.finish()
        # These are the keys of the positions that have several slots, in order.
        self.shared = distinct(np.concatenate(self._shared or [np.zeros(0, self.keys.dtype)]))
        del self._shared

    def is_unsorted(self, slots: np.ndarray) -> np.ndarray:
        """Say whether each slot is stored after an entry that it should precede."""

        def marked(slot: int) -> bool:
            bits = self._descents.get(slot // CHUNK)
            return bits is not None and bool(bits[slot % CHUNK // 8] << slot % 8 & 128)

        return np.array([marked(slot) for slot in slots.tolist()], bool)

    def _unplaced(self, start: int, stop: int, entries: Entries) -> None:
        if len(entries.slot) == stop - start or isinstance(self.storage, Dense):
            return
        slots = np.delete(np.arange(start, stop), entries.slot - start)
        padding = self.storage.is_padding(slots)
        np.add.at(self.padding, slots[padding] // (self.storage.slots // len(self.padding)), 1)
        self.out_of_range.add(slots[~padding])

    def _in_stored_order(self, start: int, stop: int, entries: Entries) -> np.ndarray:
        """Tally a chunk's entries, and return twice each key, plus one where the value is zero."""
        keys, slot = self.keys.of(entries), entries.slot
        if self.storage.ordered:
            rank = keys if self.storage.block == (1, 1) else self.keys.of_blocks(entries)
            descends = np.append(rank[0] < self._last_rank, rank[1:] < rank[:-1])
            self._last_rank = rank[-1]
            if descends.any():
                self.unsorted.add(slot[descends])
                marks = np.zeros(stop - start, bool)
                marks[slot[descends] - start] = True
                self._descents[start // CHUNK] = np.packbits(marks)
        zero = self.storage.is_zero(slice(start, stop) if len(slot) == stop - start else slot)
        self.zeros.add(slot[zero])
        self.placed += len(slot)
        offsets = entries.column - entries.row
        self.below = max(self.below, -int(offsets.min()))
        self.above = max(self.above, int(offsets.max()))
        keys += keys
        return keys + zero.astype(keys.dtype) if zero.any() else keys

    def _in_sorted_order(self, doubled: np.ndarray) -> None:
        keys = doubled >> 1
        again = np.append(keys[0] == self._last_key, keys[1:] == keys[:-1])
        self._last_key = keys[-1]
        if again.any():
            self._shared.append(distinct(keys[again]))
            keys, doubled = keys[~again], doubled[~again]  # a value other than zero sorts first
        if not len(keys):
            return
        self.nnz += len(keys)
        lines = keys // self.keys.width
        self._count_lengths(lines)
        if self.zeros.count:
            nonzero = doubled & 1 == 0
            keys, lines = keys[nonzero], lines[nonzero]
        self.nonzeros += len(keys)
        self.blocks.add(keys, lines)

    def _count_lengths(self, lines: np.ndarray) -> None:
        ends = np.flatnonzero(lines[1:] != lines[:-1])
        runs = np.diff(ends, prepend=-1, append=len(lines) - 1)
        line, length = self._last_line
        if line == lines[0]:  # the row goes on, so its earlier count was too short
            self.lengths -= collections.Counter([length])
            runs[0] += length
        self._last_line = lines[-1], int(runs[-1])
        lengths, counts = np.unique(runs, return_counts=True)
        self.lengths.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
