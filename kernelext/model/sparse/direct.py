"""These formats have no pointers, so a slot's place follows from its own index or its number."""

from dataclasses import dataclass, field

import numpy as np

from kernelext.model.sparse.storage import Entries, Storage


@dataclass(eq=False, kw_only=True)
class Coordinates(Storage):
    """Each slot has its own coordinates, as in COO, BCOO and DOK."""

    coordinates: list[np.ndarray] = field(repr=False)  # for each sparse axis
    used: int | None = None  # the slots after these are padding, whatever they say

    def entries(self, start: int, stop: int) -> Entries:
        stop = stop if self.used is None else min(stop, self.used)
        slot = np.arange(start, stop)
        return self.placed(slot, [*self.batch_of(slot), *(c[start:stop] for c in self.coordinates)])


class Diagonals(Storage):
    """In DIA, each diagonal has a slot for every column, so its ends hang over the edge."""

    def entries(self, start: int, stop: int) -> Entries:
        slot = np.arange(start, stop)
        diagonal, column = np.divmod(slot, self.slot_shape[1])
        return self.placed(slot, [column - self.indices[0].items[diagonal], column])

    def is_padding(self, slots: np.ndarray) -> np.ndarray:
        return np.ones(len(slots), bool)


class Dense(Storage):
    """Every element has a slot, and those that aren't zero are the entries."""

    def entries(self, start: int, stop: int) -> Entries:
        slot = np.flatnonzero(~self.is_zero(slice(start, stop))) + start
        line = slot // self.columns
        plane = line // self.rows
        return Entries(slot, plane, line - plane * self.rows, slot - line * self.columns)

    def crowded_fours(self) -> tuple[int, int | None]:
        """Count the aligned fours that hold over two entries, and give the first one's slot."""
        count, first = 0, None
        for start, stop in self.chunks():
            crowded = np.bitwise_count(self.is_zero(slice(start, stop)).view(np.uint32)) < 2
            count += int(np.count_nonzero(crowded))
            if first is None and count:
                first = start + 4 * int(crowded.argmax())
        return count, first
