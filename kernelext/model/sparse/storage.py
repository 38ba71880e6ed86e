"""A Storage describes any sparse format as numbered slots, each with a value and maybe a place.

The picture shows the last two axes that aren't dense. The axes before them select a *plane*.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelext.support.errors import UsageError

CHUNK = 2**16  # slots at a time, so that temporaries stay in the processor's cache
_LONGEST_AXIS = 2**53  # beyond this a browser's numbers skip integers


class Entries(NamedTuple):
    """Entries are the slots that have a place in the array, in the order of storage."""

    slot: np.ndarray
    plane: np.ndarray
    row: np.ndarray
    column: np.ndarray

    def where(self, keep: np.ndarray) -> "Entries":
        return self if keep.all() else Entries(*(each[keep] for each in self))


class Window(NamedTuple):
    plane: int
    top: int
    bottom: int  # past the last row
    left: int
    right: int


class Problem(NamedTuple):
    kind: str
    message: str
    slot: int | None = None


@dataclass(frozen=True)
class Buffer:
    """A Buffer is one of a format's arrays. It has an item per `span` slots, or per pointer."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    items: np.ndarray = field(repr=False, compare=False)
    itemsize: int = field(repr=False)
    span: int = field(default=1, repr=False)


@dataclass(eq=False, kw_only=True)
class Storage:
    format: str
    kind: str  # such as "scipy csr_matrix"
    shape: tuple[int, ...]
    data: Buffer
    slot_shape: tuple[int, ...]  # how `data` is indexed, without its dense axes
    indices: tuple[Buffer, ...] = ()
    pointers: Buffer | None = None
    n_batch: int = 0  # leading axes that have a run of slots each
    n_dense: int = 0
    block: tuple[int, int] = (1, 1)
    by_column: bool = False
    ordered: bool = True  # whether the order of slots means anything
    pads: bool = False  # whether a zero with an index out of range is padding
    claims: dict[str, str] = field(default_factory=dict)  # the flag that each finding disproves
    problems: list[Problem] = field(default_factory=list)
    note: str = ""  # how this differs from the file that it was read from

    def __post_init__(self) -> None:
        self.axes = self.shape[: len(self.shape) - self.n_dense]
        # An array with one sparse axis of vectors, like an embedding's gradient, is drawn as rows.
        self.upright = len(self.axes) == 1 and self.n_dense > 0
        *leading, self.rows, self.columns = self.in_picture(self.axes, 1)
        self.plane_shape, self.whole = tuple(leading), Window(0, 0, self.rows, 0, self.columns)
        self.planes, self.slots = math.prod(leading), math.prod(self.slot_shape)
        if max(self.planes, self.rows, self.columns) > _LONGEST_AXIS:
            raise UsageError(f"The shape {self.shape} is past the limit of 2**53 along an axis.")
        self._boxes: dict[int, tuple[int, ...] | None] = {}

    def entries(self, start: int, stop: int) -> Entries:
        raise NotImplementedError

    def is_padding(self, slots: np.ndarray) -> np.ndarray:
        """Say which of these unplaced slots are padding. The others are out of range."""
        return self.is_zero(slots) & self.pads

    def in_picture(self, axes: tuple, missing: object) -> tuple:
        """Pad sizes or coordinates with `missing`, so that they have a matrix's two axes."""
        return (*axes, missing) if self.upright else (*[missing] * (2 - len(axes)), *axes)

    def index(self, plane: int, row: int, column: int) -> tuple[int, ...]:
        """Convert a place in the picture to the index that the user would write."""
        if self.upright:
            return (int(row),)
        leading = np.unravel_index(plane, self.plane_shape)
        return (*map(int, leading), int(row), int(column))[max(0, 2 - len(self.axes)) :]

    def slot_index(self, slot: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(slot, self.slot_shape)))

    def is_zero(self, slots: np.ndarray | slice) -> np.ndarray:
        values = self.data.items[slots]
        zero: np.ndarray = values == np.zeros((), values.dtype)
        return np.asarray(zero.all(tuple(range(1, zero.ndim)))) if self.n_dense else zero

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*filter(None, [self.pointers]), *self.indices, self.data)

    def chunks(self) -> Iterator[tuple[int, int]]:
        return ((at, min(at + CHUNK, self.slots)) for at in range(0, self.slots, CHUNK))

    def within(self, window: Window) -> Iterator[Entries]:
        """Yield the entries in a window, skipping each chunk whose bounding box is outside it."""
        plane, top, bottom, left, right = window
        for start, stop in self.chunks():
            entries = None if start in self._boxes else self.entries(start, stop)
            if not (box := self.box(start, stop, entries)):
                continue
            first, last, high, low, west, east = box
            overlaps = top <= low and high < bottom and left <= east and west < right
            if not (overlaps and first <= plane <= last):
                continue
            e = entries or self.entries(start, stop)
            if first != last:
                e = e.where(e.plane == plane)
            if high < top or bottom <= low:
                e = e.where((top <= e.row) & (e.row < bottom))
            if west < left or right <= east:
                e = e.where((left <= e.column) & (e.column < right))
            yield e

    def box(self, start: int, stop: int, known: Entries | None = None) -> tuple[int, ...] | None:
        """Return the least and greatest plane, row and column of a chunk, and remember them."""
        if start not in self._boxes:
            slot, *place = known or self.entries(start, stop)
            place[0] = place[0] if self.planes > 1 else place[0][:1]
            ends = (int(end(axis)) for axis in place for end in (np.min, np.max))
            self._boxes[start] = tuple(ends) if len(slot) else None
        return self._boxes[start]

    def placed(self, slot: np.ndarray, coordinates: list[np.ndarray]) -> Entries:
        """Make Entries from a coordinate on each axis, dropping the slots that are out of range."""
        # 32-bit coordinates stay so if they can, as half the bytes take about half the time.
        kept = np.int32 if max(self.axes, default=0) < 2**31 else np.int64
        axes = [c if c.dtype == kept else np.asarray(c, np.int64) for c in coordinates]
        # Seen as unsigned, a negative index is too large.
        unsigned = [(c.view(f"u{c.itemsize}"), n) for c, n in zip(axes, self.axes, strict=True)]
        if any(each.max(initial=0) >= size for each, size in unsigned):
            keep = np.logical_and.reduce([each < size for each, size in unsigned])
            slot, axes = slot[keep], [each[keep] for each in axes]
        zeros = np.broadcast_to(np.int64(0), slot.shape)
        *leading, row, column = self.in_picture(tuple(axes), zeros)
        plane = np.ravel_multi_index(leading, self.plane_shape) if leading and len(slot) else zeros
        return Entries(slot, np.asarray(plane), row, column)

    def batch_of(self, slot: np.ndarray) -> list[np.ndarray]:
        if not self.n_batch:
            return []
        each = math.prod(self.slot_shape[self.n_batch :])
        return list(np.unravel_index(slot // each, self.slot_shape[: self.n_batch]))


def and_more(count: int) -> str:
    return f" (and {count - 1:,} more)" * (count > 1)


def bracketed(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"
