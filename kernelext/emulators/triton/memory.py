"""This module gives a launch's tensors made-up addresses, and checks each access to them."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelext.emulators.fault import Fault

# Each argument starts in the middle of its own 2^54 bytes, so even a wild address names its owner.
_BITS = 54


@dataclass(frozen=True)
class _Buffer:
    name: str
    storage: np.ndarray  # bytes; all of it, as a kernel may rightly reach outside a view
    start: int  # of the argument, in those bytes
    base: int  # the made-up address of the storage


class Memory:
    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}

    def add(self, name: str, tensor: Any) -> int:
        """Register a tensor argument, and return the address that the kernel gets for it."""
        storage = tensor.untyped_storage()
        # After tensor.numpy(), the storage could never be resized, so use ctypes.
        view = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        start = tensor.storage_offset() * tensor.element_size()
        number = len(self._buffers) + 1
        base = (2 * number + 1) << (_BITS - 1)
        self._buffers[number] = _Buffer(name, np.frombuffer(view, np.uint8), start, base)
        return base + start

    def is_real(self, addresses: np.ndarray) -> bool:
        """Say whether any of these is a real address of this process, as `data_ptr()` gives."""
        return bool(((addresses > 0) & (addresses < 1 << _BITS)).any())

    def locate(
        self, addresses: np.ndarray, dtype: np.dtype, verb: str
    ) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Yield a mask of the addresses in each argument, its elements, and the indices in it."""
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if low >> _BITS != high >> _BITS:
            owners = addresses >> _BITS
            for owner in np.unique(owners):
                which = owners == owner
                for _, elements, indices in self.locate(addresses[which], dtype, verb):
                    yield which, elements, indices
            return
        buffer, size = self._buffers.get(low >> _BITS), dtype.itemsize
        if buffer is None:
            raise Fault("undefined", f"{verb} an address that is far outside every argument")
        count = buffer.storage.size // size
        offsets = (addresses - np.uint64(buffer.base)).view(np.int64)
        if low < buffer.base or high >= buffer.base + count * size:
            first = int(offsets[(offsets < 0) | (offsets >= count * size)][0])
            index, length = (first - buffer.start) // size, count - buffer.start // size
            access = f"{verb} {buffer.name}[{index}]"
            raise Fault("undefined", f"{access}, out of bounds: it has {length} elements")
        if np.bitwise_or.reduce(offsets, axis=None) % size:
            raise Fault("undefined", f"{verb} {buffer.name} at a misaligned address")
        offsets >>= size.bit_length() - 1
        yield ..., buffer.storage[: count * size].view(dtype), offsets

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.empty(addresses.shape, dtype)
        for which, elements, indices in self.locate(addresses, dtype, "reads"):
            values[which] = elements.take(indices)
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for which, elements, indices in self.locate(addresses, values.dtype, "writes"):
            elements[indices] = values[which]

    def real(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Check made-up addresses and return the real ones, which Triton's atomics need."""
        real = np.empty(addresses.shape, np.uint64)
        for which, elements, indices in self.locate(addresses, dtype, "atomically updates"):
            real[which] = indices * dtype.itemsize + elements.ctypes.data
        return real
