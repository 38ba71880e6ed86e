"""One pass over all the slots, which counts everything and trusts nothing."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from kernelext import progress
from kernelext.layouts.direct import Dense
from kernelext.layouts.keys import BLOCKS, Keys, Sorter
from kernelext.layouts.storage import CHUNK, Entries, Storage

_SAMPLE = 200_000  # slots whose blocks are counted, unless all are asked for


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
        self.lengths: collections.Counter[int] = collections.Counter()  # of rows that have any
        self.blocks = dict.fromkeys(BLOCKS, 0)
        self.in_blocks = 0  # the nonzeros that `blocks` covers
        self._share = 1 if all_blocks else min(1, _SAMPLE / max(1, storage.slots))
        self._shared: list[np.ndarray] = []
        self._descents: dict[int, np.ndarray] = {}  # a bit for each slot, by chunk
        self._last_rank = -1

        sorter = Sorter(self.keys)
        for start, stop in storage.chunks():
            progress.stop_if_cancelled()
            entries = storage.entries(start, stop)
            self._unplaced(start, stop, entries)
            if len(entries.slot):
                for band in sorter.add(start, self._in_stored_order(start, stop, entries)):
                    self._in_sorted_order(band)
        # The keys of positions that have several slots, in order.
        self.shared = np.concatenate(self._shared or [np.zeros(0, self.keys.dtype)])
        del self._shared

    def is_unsorted(self, slots: np.ndarray) -> np.ndarray:
        """Whether each is stored after an entry that it should precede."""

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
        """Returns twice each key, plus one where the value is zero."""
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

    def _in_sorted_order(self, band: np.ndarray) -> None:
        keys = band >> 1
        lines = keys // self.keys.width
        ends = np.flatnonzero(lines[1:] != lines[:-1])
        lengths, counts = np.unique(
            np.diff(ends, prepend=-1, append=len(keys) - 1), return_counts=True
        )
        self.lengths.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        again = keys[1:] == keys[:-1]
        if again.any():
            self._shared.append(_distinct(keys[1:][again]))
            band = band[np.append(True, ~again)]  # a value other than zero sorts first
        self.nnz += len(band)
        if self.zeros.count:
            band = band[band & 1 == 0]
        due = self.in_blocks <= self._share * self.nonzeros
        self.nonzeros += len(band)
        if due and len(band):
            self.in_blocks += len(band)
            line = (band >> 1) // self.keys.width
            minor = (band >> 1) - line * self.keys.width
            for size in BLOCKS:
                blocks = line // size * self.keys.width + minor // size
                self.blocks[size] += len(_distinct(np.sort(blocks)))


def _distinct(ascending: np.ndarray) -> np.ndarray:
    return ascending[np.append(True, ascending[1:] != ascending[:-1])]
