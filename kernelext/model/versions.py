"""This module keeps all that a Ref has held, as the values written and an occasional whole copy."""

import bisect
import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

NOWHERE = -1  # the position of an element that is masked out or dropped
_REPLAY_COST = 512  # the fixed cost of replaying one write, counted in elements copied
_cursor_lock = threading.Lock()  # the widget asks from threads


@dataclass(frozen=True, slots=True)
class Selection:
    """A Selection is positions in a Ref's flat memory, in the shape of the value accessed."""

    positions: np.ndarray
    strided: bool  # if so they are a view of an `arange`: all different, and taking no memory

    def take(self, memory: np.ndarray) -> np.ndarray:
        if self._is_large_slice():
            return self._view(memory).copy()
        return np.asarray(memory[self.positions])

    def put(self, memory: np.ndarray, values: Any) -> None:
        if self._is_large_slice():
            self._view(memory)[...] = values
        else:  # flat and in order, so that the last of a repeated index wins
            memory[self.positions.ravel()] = np.ravel(values)

    def _is_large_slice(self) -> bool:
        return self.strided and self.positions.size > 256

    def _view(self, memory: np.ndarray) -> np.ndarray:
        at, size = self.positions, memory.itemsize
        strides = [stride // at.itemsize * size for stride in at.strides]
        raw: Any = memory.view(np.uint8)
        return np.ndarray(at.shape, memory.dtype, raw, int(at.flat[0]) * size, strides)


class History:
    """A History holds every version of a Ref. Version n is the Ref after its nth write.

    Its flat memory is the Ref with `padding` around it, for Pallas blocks that overhang, and then
    one more element, whose position is NOWHERE.
    """

    def __init__(self, shape: tuple[int, ...], padding: tuple[tuple[int, int], ...]) -> None:
        self.shape = shape
        self.padded = tuple(low + n + high for n, (low, high) in zip(shape, padding, strict=True))
        self.inside = tuple(slice(low, low + n) for n, (low, _) in zip(shape, padding, strict=True))
        self._writes: list[tuple[Selection, np.ndarray]] = []
        self._copies: list[tuple[int, np.ndarray]] = []
        self._cost = 0
        self._cursor: tuple[int, np.ndarray] | None = None

    @property
    def version(self) -> int:
        return len(self._writes)

    def keep(self, memory: np.ndarray) -> int:
        """Copy the newest version whole, and return the bytes that this takes."""
        self._copies.append((self.version, memory.copy()))
        self._cost = 0
        return memory.nbytes

    def add(self, selection: Selection, memory: np.ndarray) -> int:
        """Record a write that was just made to `memory`, and return the bytes that this takes."""
        values = selection.take(memory)
        self._writes.append((selection, values))
        self._cost += values.size + _REPLAY_COST
        is_due = self._cost > 4 * memory.size + 32 * _REPLAY_COST
        return values.nbytes + (self.keep(memory) if is_due else 0)

    def contents(self, version: int, index: Any = ...) -> np.ndarray:
        with _cursor_lock:
            return np.array(self.unpadded(self._seek(version))[index])

    def unpadded(self, memory: np.ndarray) -> np.ndarray:
        index: Any = (*self.inside, ...)
        return np.asarray(memory[:-1].reshape(self.padded)[index])

    def elements(self, selection: Selection) -> np.ndarray:
        """Return a selection as flat indices into the unpadded Ref, in order and with repeats."""
        at = selection.positions.ravel()
        at = at if selection.strided else at[at != NOWHERE]
        if self.padded == self.shape:
            return at.astype(np.intp)
        if not math.prod(self.shape):
            return np.zeros(0, np.intp)
        axes = np.array(np.unravel_index(at, self.padded))
        axes -= np.array([[part.start] for part in self.inside])
        within = ((axes >= 0) & (axes < np.array(self.shape)[:, None])).all(0)
        return np.asarray(np.ravel_multi_index(tuple(axes[:, within]), self.shape))

    def _seek(self, version: int) -> np.ndarray:
        """Rebuild a version, going on from the last one so that stepping takes linear time."""
        nearest = bisect.bisect_right(self._copies, version, key=lambda copy: copy[0]) - 1
        start, kept = self._copies[nearest]
        cursor, self._cursor = self._cursor, None  # an interrupt must not leave it half moved
        start, memory = cursor if cursor and start <= cursor[0] <= version else (start, kept.copy())
        for selection, values in self._writes[start:version]:
            selection.put(memory, values)
        self._cursor = version, memory
        return memory
