"""This module counts the square blocks that an array's nonzeros touch."""

import math

import numpy as np

from kernelext.model.sparse.keys import BAND, BLOCKS, Keys, distinct

_SAMPLE = 200_000  # slots whose blocks are counted, unless all are asked for


class Blocks:
    """This counts blocks from the nonzeros' sorted keys. Unless `exact`, it samples stripes."""

    def __init__(self, keys: Keys, exact: bool) -> None:
        self.counts = dict.fromkeys(BLOCKS, 0)
        self.covered = 0  # the nonzeros that were looked at
        self._width = keys.width
        self._wide = keys.width > keys.lines * keys.storage.planes  # stripes cut the longer axis
        self._every = 1 if exact else 2 ** math.floor(math.log2(1 + keys.storage.slots / _SAMPLE))
        self._band = -1
        self._open: dict[int, list[np.ndarray]] = {size: [] for size in BLOCKS}

    def add(self, keys: np.ndarray, lines: np.ndarray) -> None:
        if self._every > 1:
            along = keys - lines * self._width if self._wide else lines
            sampled = np.flatnonzero((along // BAND & self._every - 1) == 0)
            keys, lines = keys[sampled], lines[sampled]
        if not len(keys):
            return
        self.covered += len(keys)
        minors, band = keys - lines * self._width, lines[-1] // BAND
        last = int(np.searchsorted(lines, band * BAND))  # later keys may add to this band
        for size, held in self._open.items():
            blocks = lines // size * self._width + minors // size
            if band != self._band:
                self._close(size, blocks[:last])
            held.append(distinct(np.sort(blocks[last:])))
            if sum(map(len, held)) > 2 * len(held[0]):
                held[:] = [distinct(np.sort(np.concatenate(held)))]
        self._band = band

    def finish(self) -> None:
        for size in BLOCKS:
            self._close(size)

    def _close(self, size: int, *more: np.ndarray) -> None:
        if pieces := [*self._open[size], *more]:
            self.counts[size] += len(distinct(np.sort(np.concatenate(pieces))))
        self._open[size].clear()
