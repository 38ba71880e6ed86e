"""This module gives a launch's tensors made-up addresses, and checks each access to them."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelext.emulators.fault import Fault

# Each argument starts in the middle of its own 2^54 bytes, so even a wild address names its owner.
_BITS = 54


@dataclass(frozen=True)
class Buffer:
    """A Buffer is what one argument may reach. Its offsets are bytes from the storage's start."""

    name: str
    storage: np.ndarray
    start: int  # of the argument
    base: int  # the made-up address of the storage
    reach: range
    # For a view with gaps, this says whether each element in `reach` is the view's own.
    owned: np.ndarray | None = None

    def element(self, offset: int, size: int) -> str:
        return f"{self.name}[{(offset - self.start) // size}]"


class Located(NamedTuple):
    """This is the part of an access that falls in one argument."""

    lanes: Any
    buffer: Buffer
    elements: np.ndarray  # the storage, as the type that is accessed
    indices: np.ndarray


def of(tensor: Any) -> tuple[np.ndarray, int]:
    """Return the bytes of a tensor's storage, and where in them it starts."""
    storage = tensor.untyped_storage()
    # After tensor.numpy(), the storage could never be resized, so use ctypes.
    view = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(view, np.uint8), tensor.storage_offset() * tensor.element_size()


class Memory:
    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}

    def add(self, name: str, storage: np.ndarray, start: int, view: Any = None) -> int:
        """Register an argument, and return the address that the kernel gets for it.

        Given the layout of a `view`, only its elements may be accessed. Otherwise all of the
        storage may, as a compiler's kernel can rightly reach outside a view.
        """
        number = len(self._buffers) + 1
        base = (2 * number + 1) << (_BITS - 1)
        bounds = _bounds(view, start) if view else (range(storage.size), None)
        self._buffers[number] = Buffer(name, storage, start, base, *bounds)
        return base + start

    def is_real(self, addresses: np.ndarray) -> bool:
        """Say whether any of these is a real address of this process, as `data_ptr()` gives."""
        return bool(((addresses > 0) & (addresses < 1 << _BITS)).any())

    def name(self, address: int, size: int) -> str:
        """Return an element as a kernel would write it, whether or not it exists."""
        buffer = self._buffers.get(address >> _BITS)
        return buffer.element(address - buffer.base, size) if buffer else "an element"

    def locate(self, addresses: np.ndarray, dtype: np.dtype, verb: str) -> Iterator[Located]:
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if low >> _BITS != high >> _BITS:
            owners = addresses >> _BITS
            for owner in np.unique(owners):
                which = owners == owner
                for found in Memory.locate(self, addresses[which], dtype, verb):
                    yield found._replace(lanes=which)
            return
        buffer, size = self._buffers.get(low >> _BITS), dtype.itemsize
        if buffer is None:
            raise Fault("undefined", f"{verb} an address that is far outside every argument")
        offsets, reach = (addresses - np.uint64(buffer.base)).view(np.int64), buffer.reach
        if low - buffer.base < reach.start or high - buffer.base + size > reach.stop:
            outside = (offsets < reach.start) | (offsets + size > reach.stop)
            raise _outside(buffer, int(offsets[outside][0]), size, verb)
        if np.bitwise_or.reduce(offsets, axis=None) % size:
            raise Fault("undefined", f"{verb} {buffer.name} at a misaligned address")
        if buffer.owned is not None:
            owned = buffer.owned[(offsets - reach.start) // (len(reach) // buffer.owned.size)]
            if not owned.all():
                raise _outside(buffer, int(offsets[~owned][0]), size, verb)
        offsets >>= size.bit_length() - 1
        elements = buffer.storage[: buffer.storage.size // size * size].view(dtype)
        yield Located(..., buffer, elements, offsets)

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.empty(addresses.shape, dtype)
        for found in self.locate(addresses, dtype, "reads"):
            values[found.lanes] = self.read(found)
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for found in self.locate(addresses, values.dtype, "writes"):
            self.write(found, values[found.lanes])

    def read(self, found: Located) -> np.ndarray:
        return found.elements.take(found.indices)

    def write(self, found: Located, values: np.ndarray) -> None:
        found.elements[found.indices] = values

    def real(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Check made-up addresses and return the real ones, which Triton's atomics need."""
        real = np.empty(addresses.shape, np.uint64)
        for found in self.locate(addresses, dtype, "atomically updates"):
            if not found.elements.flags.writeable:  # Triton's atomics wouldn't ask
                raise ValueError("assignment destination is read-only")
            real[found.lanes] = found.indices * dtype.itemsize + found.elements.ctypes.data
        return real


def _bounds(view: Any, start: int) -> tuple[range, np.ndarray | None]:
    if 0 in view.shape:
        return range(start, start), None
    axes = sorted((step, n) for n, step in zip(view.shape, view.stride, strict=True) if step)
    span, has_gaps = 1, False
    for step, length in axes:
        has_gaps |= step > span and length > 1
        span += step * (length - 1)
    owned = np.zeros(span, bool) if has_gaps else None
    if owned is not None:
        steps, lengths = zip(*axes, strict=True)
        np.lib.stride_tricks.as_strided(owned, lengths, steps)[...] = True
    return range(start, start + span * view.dtype.itemsize), owned


def _outside(buffer: Buffer, offset: int, size: int, verb: str) -> Fault:
    access = f"{verb} {buffer.element(offset, size)}, out of bounds"
    if offset in buffer.reach and buffer.owned is not None:
        return Fault("undefined", f"{access}: the tensor isn't contiguous, and skips that element")
    length = (buffer.reach.stop - buffer.start) // size
    if buffer.owned is not None:
        return Fault("undefined", f"{access}: its last element is {buffer.name}[{length - 1}]")
    return Fault("undefined", f"{access}: it has {length} element{'s' * (length != 1)}")
