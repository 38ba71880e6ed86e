"""This builder stops a hand-written kernel where it does what a GPU leaves to chance."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from triton.runtime.interpreter import TensorHandle

from kernelext.backends.torch.triton.call import KernelError, Place
from kernelext.emulators.triton import formats, places, undefined
from kernelext.emulators.triton.builder import Builder, lanes_of
from kernelext.emulators.triton.races import Watched

_LANES = 1 << 24  # more than any block has
_FIRST = 1 << 62  # marks count down from here, so that the largest is the earliest lane
_ADVICE = "Give the load an `other`, or mask that element out with `tl.where`."


class _Masked(NamedTuple):
    """This is a load that left some lanes undefined."""

    place: Place
    addresses: np.ndarray
    size: int


class Checking(Builder):
    memory: Watched

    def __init__(self, memory: Watched) -> None:
        super().__init__(memory)
        self.masked: list[_Masked] = []  # of the running program
        self.is_ignored = False  # whether the running atomic's result is thrown away

    def require(self, value: Any, use: str, lanes: Any = ...) -> None:
        """Raise if a value is undefined in any of these lanes. `use` says what is done with it."""
        found = undefined.marks(value)
        if found is None or not (found := found[lanes]).any():
            return
        load, lane = divmod(_FIRST - int(found[found > 0][0]), _LANES)
        place, addresses, size = self.masked[load - 1]
        here, element = places.here(), self.memory.name(int(addresses.flat[lane]), size)
        where = "This line" if here == place else f"Line {here.line}"
        where += f" of `{here.text.name}`" * (here.text != place.text)
        message = (
            f"Program {self.memory.order.program} masks off {element} with no `other`, so its "
            f"value is undefined. {where} {use}. {_ADVICE}"
        )
        raise KernelError("undefined", message, place)

    def create_masked_load(
        self, pointer: Any, mask: Any, other: Any, *hints: Any, **named: Any
    ) -> Any:
        lanes = self._active(pointer, mask)
        is_volatile = bool(hints) and hints[-1] is True
        with self._atomic(pointer, lanes, "reads", "ACQUIRE") if is_volatile else _PLAIN:
            result = super().create_masked_load(pointer, mask, other, *hints, **named)
        if lanes is not ... and other is None:
            self.masked.append(_Masked(places.here(), pointer.data, result.data.itemsize))
            numbers = np.arange(lanes.size).reshape(lanes.shape) + len(self.masked) * _LANES
            undefined.mark(result, np.where(lanes, 0, _FIRST - numbers))
        elif lanes is not ... and (inherited := undefined.marks(other)) is not None:
            undefined.mark(result, np.where(lanes, 0, inherited))
        return result

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *hints: Any) -> None:
        self._active(pointer, mask, value)
        super().create_masked_store(pointer, value, mask, *hints)

    def create_atomic_store(self, pointer: Any, value: Any, mask: Any, *order: Any) -> None:
        lanes = self._active(pointer, mask, value)
        with self._atomic(pointer, lanes, "writes", order[0].name):
            super().create_masked_store(pointer, value, mask)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *order: Any) -> Any:
        self._active(pointer, np.ones((), bool), expected, value)
        with self._atomic(pointer, ..., "atomically updates", order[0].name):
            return super().create_atomic_cas(pointer, expected, value, *order)

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        lanes = self._active(pointer, mask, value)
        with self._atomic(pointer, lanes, "atomically updates", order[0].name):
            return super().create_atomic_rmw(op, pointer, value, mask, *order)

    def create_assert(self, condition: Any, message: str) -> None:
        self.require(condition, "asserts something that depends on it")
        super().create_assert(condition, message)

    def _atomic(self, pointer: Any, lanes: Any, verb: str, semantic: str) -> Any:
        dtype = formats.held_as(pointer.dtype.scalar.element_ty)
        # A program that ignores what it found can't have waited for it.
        acquires = "ACQUIRE" in semantic and not self.is_ignored
        addresses = pointer.data[lanes]
        return self.memory.atomically(addresses, dtype, verb, acquires, "RELEASE" in semantic)

    def _active(self, pointer: Any, mask: Any, *stored: Any) -> Any:
        """Return the lanes of an access, once it is known that they use nothing undefined."""
        if type(mask) is TensorHandle and mask.data.shape != pointer.data.shape:
            mask = self.create_broadcast(mask, pointer.data.shape)
        lanes = lanes_of(mask)
        if self.masked:
            self.require(mask, "makes a mask from it")
            self.require(pointer, "makes an address from it", lanes)
            for value in stored:
                if (found := undefined.marks(value)) is not None and found[lanes].any():
                    address = int(pointer.data[lanes][found[lanes] > 0][0])
                    element = self.memory.name(address, value.data.itemsize)
                    self.require(value, f"stores a result that depends on it in {element}", lanes)
        return lanes


_PLAIN = contextlib.nullcontext()
_ACCESSES = ("load", "store", "atomic", "descriptor", "assert", "assume", "print", "inline_asm")
for _name in dir(Builder):
    if _name.startswith("create_") and not any(word in _name for word in _ACCESSES):
        _method = undefined.following(_name.removeprefix("create_"), getattr(Builder, _name))
        setattr(Checking, _name, _method)
