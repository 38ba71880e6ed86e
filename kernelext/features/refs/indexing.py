"""This module finds the elements that a Ref's indexers and views reach, even out of range.

JAX keeps the classes of these private, so they are told apart by name, here only.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kernelext.features.refs.tape import Stop, View
from kernelext.model.versions import NOWHERE, Selection

# A slice or a scalar that is out of range is moved back in. An array's element is clamped for a
# read and dropped for a write. A masked access moves nothing, and a strict one also doesn't count
# a negative index from the end.
Mode = Literal["read", "write", "masked", "strict"]
_MOST_SPELLED = 8  # an index array with more elements is abbreviated


@dataclass(slots=True)
class Reached:
    view: View
    positions: np.ndarray
    index: str = ""
    dtype: Any = None  # the type that a bitcast gives the elements
    stray: str = ""  # what became of an index that was out of range
    axes: Sequence[np.ndarray] = ()  # the last index, if it went out of range
    outside: str = ""  # the first element of it that did

    @property
    def selection(self) -> Selection:
        return Selection(self.positions, self.positions.base is self.view.buffer.positions)


def split(ref: Any) -> tuple[View, Sequence[Any]]:
    """Return the View and the transforms of a Ref, or of JAX's `TransformedRef` of one."""
    if isinstance(ref, View):
        return ref, ()
    if not isinstance(ref.ref, View):
        raise Stop("a choice between Refs isn't followed.")
    return ref.ref, ref.transforms


def reach(view: View, transforms: Sequence[Any], mode: Mode, literals: Container[int]) -> Reached:
    found = Reached(view, view.positions, view.index)
    for transform in transforms:
        kind = type(transform).__name__
        if kind == "NDIndexer":
            _index(found, transform.indices, mode, literals)
        elif kind == "ReshapeTransform":
            found.positions = found.positions.reshape(transform.shape)
            found.index += f".reshape({', '.join(map(str, transform.shape))})"
        elif kind == "TransposeTransform":
            found.positions = found.positions.transpose(transform.permutation)
            found.index += f".transpose({', '.join(map(str, transform.permutation))})"
        elif kind == "BitcastTransform":
            found.dtype = np.dtype(transform.dtype)
            found.index += f".bitcast({found.dtype})"
            if found.dtype.itemsize != view.buffer.memory.itemsize:
                raise Stop("a bitcast that changes the width of a Ref's elements isn't followed.")
        elif kind != "MemorySpaceCastTransform":
            raise Stop(f"a view through `{kind}` isn't followed.")
    found.index = found.index or "[...]"
    return found


def _index(found: Reached, indices: Sequence[Any], mode: Mode, literals: Container[int]) -> None:
    parts = [_concrete(index) for index in indices]
    shape = found.positions.shape
    spelled = [_spell(part, size) for part, size in zip(parts, shape, strict=True)]
    while spelled and spelled[-1] == ":":
        spelled.pop()
    found.index += f"[{', '.join(spelled)}]" * bool(spelled)
    for at, index in enumerate(indices):
        # `x_ref[-1]` means the last element, but an `i - 1` that comes to -1 is a slip.
        if id(index) in literals and not index.ndim and -shape[at] <= index < 0:
            parts[at] = int(index) + shape[at]
    wraps = mode == "strict" and any(type(part) is int and part < 0 for part in parts)
    found.axes = ()
    if all(map(_is_plain, parts, shape)) and not wraps:
        basic: Any = [slice(p.start, p.stop, p.step) if type(p) is range else p for p in parts]
        found.positions = found.positions[(*basic, ...)]
    elif mode in ("read", "write") and all(
        type(p) is int or getattr(p, "step", 0) == 1 for p in parts
    ):
        _slice_dynamically(found, parts)
    else:
        _gather(found, parts, mode)


def _concrete(index: Any) -> int | range | np.ndarray:
    if hasattr(index, "stride"):
        start = int(index.start)
        return range(start, start + int(index.size) * index.stride, index.stride)
    array = np.asarray(index)
    if array.dtype == bool:
        raise Stop("JAX can't index a Ref by a boolean mask. Select with `jnp.where`.")
    return array.astype(np.int64) if array.ndim else int(array)


def _is_plain(part: Any, size: int) -> bool:
    if type(part) is range:
        return not part or (part.start >= 0 and part[-1] < size)
    return type(part) is int and -size <= part < size


def _slice_dynamically(found: Reached, parts: list[Any]) -> None:
    basic: list[Any] = []
    for part, size in zip(parts, found.positions.shape, strict=True):
        start, length = (part, 1) if type(part) is int else (part.start, len(part))
        start += size * (start < 0)
        moved = min(max(start, 0), size - length)
        if moved != start:
            found.stray = f"JAX moves it to {'start at ' * (type(part) is range)}{moved}"
        basic.append(moved if type(part) is int else slice(moved, moved + length))
    found.positions = found.positions[(*basic, ...)]


def _gather(found: Reached, parts: list[Any], mode: Mode) -> None:
    """Index as NumPy would, with an array for every axis."""
    shape = found.positions.shape
    arrays = [at for at, part in enumerate(parts) if type(part) is not range]
    together = np.broadcast_shapes(*(np.shape(parts[at]) for at in arrays))
    # The arrays' axes take their place if they are side by side, and else come first.
    first = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
    slices = [at for at in range(len(parts)) if at not in arrays]
    index, asked, outside = [], [], np.zeros((), bool)
    for at, (part, size) in enumerate(zip(parts, shape, strict=True)):
        if at in arrays:
            axis, following = np.asarray(part), len(slices) - first
        else:
            axis, order = np.arange(part.start, part.stop, part.step), slices.index(at)
            following = len(slices) - order - 1 + len(together) * (order < first)
        axis = axis.reshape(axis.shape + (1,) * following)
        asked.append(axis)
        axis = axis if mode == "strict" else np.where(axis < 0, axis + size, axis)
        outside = outside | (axis < 0) | (axis >= size)
        index.append(np.clip(axis, 0, size - 1))
    found.positions = np.asarray(found.positions[tuple(index)])
    if outside.any():
        found.axes = asked
        found.stray = "JAX reads the nearest element" if mode == "read" else "JAX drops that update"
        if mode != "read":
            found.positions = np.where(outside, np.int32(NOWHERE), found.positions)


def _spell(part: Any, size: int) -> str:
    if type(part) is range:
        if part == range(size):
            return ":"
        stop = part[-1] + 1 if part else part.start
        return f"{part.start}:{stop}" + f":{part.step}" * (part.step != 1)
    if type(part) is int:
        return str(part)
    if part.size <= _MOST_SPELLED:
        return str(part.tolist())
    return f"[{', '.join(map(str, part.flat[:4].tolist()))}, … {part.size:,} in all]"
