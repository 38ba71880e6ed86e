"""This module carries out block pointers with plain ones, on every release of Triton alike."""

import dataclasses
from typing import Any

import triton.language as tl


@dataclasses.dataclass(frozen=True)
class BlockPointer:
    base: Any
    shape: Any
    strides: Any
    offsets: Any
    block_shape: Any
    order: Any = None

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @property
    def type(self) -> Any:
        return self.base.type

    def advance(self, offsets: Any) -> "BlockPointer":
        moved = [old + step for old, step in zip(_each(self.offsets), _each(offsets), strict=True)]
        return dataclasses.replace(self, offsets=moved)

    def load(self, boundary_check: Any = (), padding_option: Any = "", **hints: Any) -> Any:
        pointers, mask = self._elements(boundary_check)
        other = {"zero": 0, "nan": float("nan")}.get(padding_option)
        return tl.load(pointers, mask, None if mask is None else other, **hints)

    def store(self, value: Any, boundary_check: Any = (), **hints: Any) -> None:
        pointers, mask = self._elements(boundary_check)
        tl.store(pointers, value, mask, **hints)

    def _elements(self, checked: Any) -> tuple[Any, Any]:
        pointers, mask, sides = self.base, None, _each(self.block_shape)
        axes = zip(*map(_each, (self.shape, self.strides, self.offsets)), sides, strict=True)
        for axis, (length, stride, offset, side) in enumerate(axes):
            along = [side if each == axis else 1 for each in range(len(sides))]
            index = tl.reshape(tl.arange(0, side).to(tl.int64) + offset, along)
            pointers = pointers + index * stride
            if axis in _each(checked or ()) or checked == axis:
                inside = (index >= 0) & (index < length)
                mask = inside if mask is None else mask & inside
        return pointers, mask


def _each(values: Any) -> list[Any]:
    values = values if isinstance(values, tuple | list | tl.tuple) else [values]
    return [each.value if isinstance(each, tl.constexpr) else each for each in values]


def provide(scope: Any, module: Any) -> None:
    """Make `module`, which is `triton.language` or its core, use these block pointers."""

    def either(name: str) -> Any:
        plain = getattr(module, name)

        def access(pointer: Any, *args: Any, **named: Any) -> Any:
            if isinstance(pointer, BlockPointer):
                return getattr(pointer, name)(*args, **named)
            return plain(pointer, *args, **named)

        return access

    scope.set_attr(module, "load", either("load"))
    scope.set_attr(module, "store", either("store"))
    scope.set_attr(module, "make_block_ptr", BlockPointer)
    scope.set_attr(module, "advance", lambda base, offsets: base.advance(offsets))
