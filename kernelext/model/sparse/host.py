"""This module builds a `Storage` in host memory from a format's buffers, which may disagree."""

import math
from typing import Any

import numpy as np

from kernelext.model.sparse.compressed import Compressed
from kernelext.model.sparse.direct import Coordinates, Dense
from kernelext.model.sparse.storage import Buffer, Problem, Storage
from kernelext.support.errors import UsageError

_MOST_COPIED = 2**24  # bytes of a buffer. A larger one is borrowed, to spare the memory.

Named = tuple[str, Any]


class Host:
    def __init__(self, copy: bool = False) -> None:
        self._copy = copy

    def array(self, original: Any) -> np.ndarray:
        array = np.asarray(original)
        if not (array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes"):
            raise UsageError(f"Expected an array of numbers, not of {array.dtype}.")
        return array.copy() if self._copy or array.nbytes <= _MOST_COPIED else array

    def buffer(self, named: Named, leading: tuple[int, ...] | None = None, span: int = 1) -> Buffer:
        """Flatten a buffer's `leading` axes into one. One of size 1 is broadcast, as JAX allows."""
        name, original = named
        array = self.array(original)
        leading = array.shape if leading is None else leading
        rest = array.shape[len(leading) :]
        sizes = zip(array.shape, leading, strict=False)
        array = array[tuple(slice(want) for _, want in sizes)]
        try:
            items = np.broadcast_to(array, leading + rest).reshape(math.prod(leading), *rest)
        except ValueError:
            shapes = f"is {tuple(original.shape)}, where {leading} was expected"
            raise UsageError(f"This array is broken: the shape of `{name}` {shapes}.") from None
        shape, itemsize = tuple(original.shape), original.dtype.itemsize
        dtype = str(original.dtype).removeprefix("torch.")
        return Buffer(name, dtype, shape, math.prod(shape) * itemsize, items, itemsize, span)

    def dense(self, kind: str, array: Any) -> Storage:
        shape = tuple(array.shape)
        data = self.buffer(("data", array))
        return Dense(format="dense", kind=kind, shape=shape, data=data, slot_shape=shape)

    def compressed(self, pointers: Named, indices: Named, data: Named, **about: Any) -> Storage:
        n_batch, blocks = about.get("n_batch", 0), about.get("block", ())
        batch = about["shape"][:n_batch]
        each, problems = _slots([indices, data], n_batch)
        offsets = self.buffer(pointers, (*batch, pointers[1].shape[-1]))
        return Compressed(
            pointers=offsets,
            offsets=offsets.items.reshape(math.prod(batch), offsets.shape[-1]),
            indices=(self.buffer(indices, (*batch, each), math.prod(blocks)),),
            data=self.buffer(data, (*batch, each, *blocks)),
            slot_shape=(*batch, each, *blocks),
            problems=problems,
            **about,
        )

    def coordinates(self, indices: list[Named], data: Named, **about: Any) -> Coordinates:
        """Read COO, whose indices are a buffer for each axis or one buffer with all axes last."""
        n_batch = about.get("n_batch", 0)
        each, problems = _slots([*indices, data], n_batch)
        slot_shape = (*about["shape"][:n_batch], each)
        buffers = tuple(self.buffer(named, slot_shape) for named in indices)
        axes = [axis for b in buffers for axis in (b.items.T if b.items.ndim > 1 else [b.items])]
        if len(axes) + n_batch + about.get("n_dense", 0) != len(about["shape"]):
            raise UsageError(f"This array is broken: its indices don't fit {about['shape']}.")
        return Coordinates(
            coordinates=axes,
            indices=buffers,
            data=self.buffer(data, slot_shape),
            slot_shape=slot_shape,
            problems=problems,
            **about,
        )


def _slots(buffers: list[Named], axis: int) -> tuple[int, list[Problem]]:
    lengths = {name: array.shape[axis] for name, array in buffers}
    least = min(lengths.values())
    if least == max(lengths.values()):
        return least, []
    sizes = " and ".join(f"`{name}` has {n:,}" for name, n in lengths.items())
    message = f"The buffers' lengths should agree, but {sizes}. Don't compute with this array."
    return least, [Problem("invalid", message)]
