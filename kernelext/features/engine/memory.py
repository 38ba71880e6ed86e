"""This module ships the memory behind arrays, so that arrays which overlap still do on arrival.

Only the bytes that the arrays span are sent, so a slice doesn't bring its whole dataset along.
"""

import bisect
import ctypes
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelext.features.engine.pieces import PIECE, Digests, Pieces, cut

HOST = "host"


@dataclass(eq=False)
class Span:
    """A Span is the memory from an array's first byte to its last. This class is NumPy's."""

    owner: Any  # which keeps the memory alive
    start: int
    stop: int
    alignment: int = 1
    space: Hashable = HOST  # addresses can be compared only within one

    @classmethod
    def of(cls, array: np.ndarray) -> "Span":
        start, stop = np.lib.array_utils.byte_bounds(array)
        return cls(array, start, stop, array.dtype.alignment if array.flags.aligned else 1)

    @classmethod
    def allocate(cls, size: int) -> "Span":
        return cls.of(np.empty(size, np.uint8))

    @property
    def is_intact(self) -> bool:
        """Say whether the memory is still at this address."""
        return True

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the bytes at these addresses. On the host, that is a view."""
        memory: Any = (ctypes.c_uint8 * (stop - start)).from_address(start)
        memory.owner = self.owner
        return np.frombuffer(memory, np.uint8)

    def write(self, start: int, data: Any) -> None:
        self.read(start, start + len(data))[:] = np.frombuffer(data, np.uint8)

    def was_written(self) -> None:
        """Tell the owner that its values have changed."""

    def lend(self) -> None:
        """Tell the owner that another library's array is going to use its memory."""


@dataclass(eq=False)
class Block:
    """A Block is the memory of some arrays that overlap."""

    spans: list[Span]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def kind(self) -> type[Span]:
        """Return the class that allocates its copy. NumPy can use any library's memory."""
        return next((type(span) for span in self.spans if type(span) is not Span), Span)

    def read(self) -> np.ndarray:
        return self.spans[0].read(self.start, self.stop)

    def piece(self, number: int) -> bytes:
        start = self.start + number * PIECE
        return self.spans[0].read(start, min(start + PIECE, self.stop)).tobytes()

    def write_piece(self, number: int, piece: Any) -> None:
        self.spans[0].write(self.start + number * PIECE, piece)


@dataclass(frozen=True)
class Shipped:
    """This is a block on its way."""

    kind: type[Span]
    size: int
    digests: Digests
    is_mutable: bool

    def arrive(self, pieces: Pieces) -> Block:
        span = self.kind.allocate(self.size)
        block = Block([span], span.start, span.stop)
        for number, name in enumerate(self.digests):
            block.write_piece(number, pieces[name])
        return block


@dataclass(frozen=True)
class Layout:
    """A Layout has the new blocks, and each span's block and offset. Old blocks number first."""

    shipped: tuple[Shipped, ...]
    places: tuple[tuple[int, int], ...]


def lay_out(spans: list[Span], old: Sequence[Block], pieces: Pieces) -> tuple[Layout, list[Block]]:
    """Place each span in an old block, which the other side has too, or else in a new one."""
    usable = sorted((b.start, b.stop, n) for n, b in enumerate(old) if b.spans[0].is_intact)
    places: dict[Span, tuple[int, int]] = {}
    spaces: dict[Hashable, list[Span]] = {}
    for span in spans:
        at = bisect.bisect_right(usable, span.start, key=lambda each: each[0]) - 1
        if span.space == HOST and at >= 0 and span.stop <= usable[at][1]:
            places[span] = usable[at][2], span.start - usable[at][0]
        else:
            spaces.setdefault(span.space, []).append(span)
    order = {span: at for at, span in enumerate(spans)}
    new = [block for each in spaces.values() for block in _merged(each)]
    new.sort(key=lambda block: min(order[span] for span in block.spans))
    for number, block in enumerate(new, len(old)):
        places |= {span: (number, span.start - block.start) for span in block.spans}
    shipped = (
        Shipped(b.kind, b.size, cut(b.read(), pieces), type(b.spans[0].space) is not object)
        for b in new
    )
    return Layout(tuple(shipped), tuple(places[span] for span in spans)), new


def _merged(spans: list[Span]) -> list[Block]:
    blocks: list[Block] = []
    for span in sorted(spans, key=lambda span: span.start):
        if not blocks or span.start >= blocks[-1].stop:
            blocks.append(Block([], span.start, span.stop))
        block = blocks[-1]
        block.spans.append(span)
        # Its offset must be whole elements. In a mapped file, its address may not be.
        block.start -= (block.start - span.start) % span.alignment
        block.stop = max(block.stop, span.stop)
    return blocks


def alone(array: np.ndarray) -> Span:
    """Return the span of an immutable array, which shares its copy with no other."""
    span = Span.of(array)
    span.space = object()
    return span


def array_at(
    place: tuple[Block, int], dtype: Any, shape: Any, strides: Any, is_writable: bool
) -> np.ndarray:
    block, offset = place
    for span in block.spans:
        span.lend()
    below = sum(
        stride * (size - 1) for size, stride in zip(shape, strides, strict=True) if stride < 0
    )
    array: np.ndarray = np.ndarray(shape, dtype, block.read(), offset - below, strides)
    array.flags.writeable = is_writable
    return array
