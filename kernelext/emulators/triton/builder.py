"""This module checks each interpreted load, store and atomic before it touches memory."""

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import formats
from kernelext.emulators.triton.arithmetic import Arithmetic
from kernelext.emulators.triton.memory import Memory

# A program that polls this often in one `while` waits for another, which has yet to start.
_MOST_POLLS = 5000
WAITING = "programs that wait for later ones"


def lanes_of(mask: Any) -> Any:
    """Return an index that picks the active lanes. A descriptor's mask may be a bare array."""
    active = mask if isinstance(mask, np.ndarray) else mask.data
    return ... if active.all() else active


class Builder(Arithmetic):
    """The Builder ignores cache hints, the only arguments that differ between Triton releases."""

    def __init__(self, memory: Memory | None = None) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(
            self.options,
            debug=True,  # or assertions are left out
            sanitize_overflow=False,
            supported_fp8_dtypes=tuple(formats.FP8),
        )
        self.memory = memory or Memory()
        self.stop_waiting()

    def stop_waiting(self) -> None:
        self._polled, self._polls = b"", 0

    def _poll(self, addresses: np.ndarray, found: np.ndarray) -> None:
        polled = addresses.tobytes() + found.tobytes()
        self._polled, self._polls = polled, self._polls + 1 if polled == self._polled else 0
        if self._polls > _MOST_POLLS:
            raise NotImplementedError(WAITING)

    def create_int_to_ptr(self, src: Any, dst_type: Any) -> Any:
        pointer = self.create_bitcast(src, dst_type)
        if self.memory.is_real(pointer.data):
            raise NotImplementedError("an address that was passed as an integer")
        return pointer

    def create_addptr(self, pointer: Any, offset: Any) -> Any:
        size = formats.held_as(pointer.dtype.scalar.element_ty).itemsize
        moved = np.multiply(offset.data, size, dtype=np.int64, casting="unsafe").view(np.uint64)
        moved += pointer.data
        return TensorHandle(moved, pointer.dtype)

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *hints: Any, **_: Any) -> Any:
        dtype, lanes = pointer.dtype.scalar.element_ty, lanes_of(mask)
        loaded = self.memory.load(pointer.data[lanes], formats.held_as(dtype))
        if hints and hints[-1] is True:  # volatile
            self._poll(pointer.data, loaded)
        if lanes is ...:
            return TensorHandle(loaded, dtype)
        # Without `other`, the rest are undefined. Zero is harmless as an index, even unmasked.
        result = np.zeros(pointer.data.shape, loaded.dtype) if other is None else other.data.copy()
        result[lanes] = loaded
        return TensorHandle(result, dtype)

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *hints: Any) -> None:
        lanes = lanes_of(mask)
        self.memory.store(pointer.data[lanes], value.data[lanes])

    def create_gather(self, source: Any, indices: Any, axis: int) -> Any:
        length = source.data.shape[axis]
        if (wrong := indices.data[(indices.data < 0) | (indices.data >= length)]).size:
            message = f"gathers index {wrong[0]}, out of bounds: that axis has {length} elements"
            raise Fault("undefined", message)
        return super().create_gather(source, indices, axis)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *order: Any) -> Any:
        real = TensorHandle(self.memory.real(pointer.data, value.data.dtype), pointer.dtype)
        dense = (TensorHandle(each.data.copy(), each.dtype) for each in (expected, value))
        old = super().create_atomic_cas(real, *dense, *order)
        self._poll(pointer.data, old.data)
        return old

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        active, dtype = np.broadcast_to(mask.data, pointer.data.shape), value.dtype.scalar
        addresses, operand = pointer.data[active], TensorHandle(value.data[active], dtype)
        real = TensorHandle(self.memory.real(addresses, value.data.dtype), pointer.dtype)
        old = np.zeros(active.shape, value.data.dtype)
        if op.name == "FADD" and dtype == tl.bfloat16:  # which Triton's own atomics lack
            old[active] = self._add_in_turn(addresses, operand)
        elif addresses.size:
            every = TensorHandle(np.ones(addresses.shape, bool), tl.int1)
            old[active] = super().create_atomic_rmw(op, real, operand, every, *order).data
        self._poll(addresses, old)
        return TensorHandle(old, dtype)

    def create_atomic_poll(self, pointer: Any, expected: Any, timeout: Any, *order: Any) -> Any:
        every = TensorHandle(np.ones(pointer.data.shape, bool), tl.int1)
        matched = self.create_atomic_load(pointer, every, *order).data == expected.data
        if timeout is None and not matched.all():
            raise NotImplementedError(WAITING)
        return TensorHandle(matched, tl.int1)

    def create_descriptor_reduce(self, kind: Any, described: Any, value: Any, at: Any) -> None:
        pointer, mask = described.materialize_pointers(at)
        dtype, name = value.dtype.scalar, kind.name
        if dtype.is_floating() and name != "ADD":
            raise NotImplementedError("a descriptor's atomic minimum or maximum of floats")
        prefix = "F" if dtype.is_floating() else "U" * (name[0] == "M" and dtype.is_int_unsigned())
        op = getattr(ir.ATOMIC_OP, prefix + name)
        self.create_atomic_rmw(op, pointer, value, mask, ir.MEM_SEMANTIC.RELAXED, None)

    def create_grid_dependency_wait(self) -> None:
        """These two order this launch with the next, which runs after it anyway."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def _add_in_turn(self, addresses: np.ndarray, operand: Any) -> np.ndarray:
        """Add each address's first lane, then its second and so on, since every sum is rounded."""
        old, order = np.empty_like(operand.data), np.argsort(addresses, kind="stable")
        _, places, counts = np.unique(addresses[order], return_index=True, return_counts=True)
        while places.size:
            lanes = order[places]
            old[lanes] = self.memory.load(addresses[lanes], old.dtype)
            terms = (TensorHandle(data[lanes], operand.dtype) for data in (old, operand.data))
            self.memory.store(addresses[lanes], self.create_fadd(*terms).data)
            places, counts = places[counts > 1] + 1, counts[counts > 1] - 1
        return old
