"""This module reads and writes a tensor's bytes on any device, and makes a tensor over them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelext.features.engine.memory import HOST, Block, Span


@dataclass(eq=False)
class TensorSpan(Span):
    base: int = 0  # the address at which the storage starts
    storage: Any = None
    original: Any = None  # if the owner is only a dense copy of it

    @classmethod
    def of(cls, tensor: Any) -> "TensorSpan":
        storage, size = tensor.untyped_storage(), tensor.element_size()
        # On `mps` a storage's pointer is a handle, so a device's addresses count from each storage.
        space, base = (HOST, storage.data_ptr()) if tensor.is_cpu else (storage._cdata, 0)
        start = base + tensor.storage_offset() * size
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.detach(), start, start + (last + 1) * size, size, space, base, storage)

    @classmethod
    def allocate(cls, size: int) -> "TensorSpan":
        with torch.inference_mode(False):
            return cls.of(torch.empty(size, dtype=torch.uint8, device="cpu"))

    @property
    def is_intact(self) -> bool:
        return self.space != HOST or self.storage.data_ptr() == self.base

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.space == HOST:
            return super().read(start, stop)
        return np.asarray(self._bytes()[start:stop].cpu().numpy())

    def write(self, start: int, data: Any) -> None:
        if self.space == HOST:
            super().write(start, data)
        else:
            values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._bytes()[start : start + len(data)].copy_(values)

    def was_written(self) -> None:
        if self.original is not None:
            with torch.inference_mode(self.original.is_inference()):
                self.original.copy_(self.owner)
        elif not self.owner.is_inference():
            torch.autograd.graph.increment_version(self.owner)

    def lend(self) -> None:
        if self.space == HOST:
            self._bytes().numpy()  # after which torch refuses to move the memory

    def _bytes(self) -> Any:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


def tensor_at(
    place: tuple[Block, int], dtype: Any, shape: Any, strides: Any, is_inference: bool
) -> Any:
    block, offset = place
    spans = [span for span in block.spans if isinstance(span, TensorSpan)]
    covering = (
        s for s in spans if s.base <= block.start < block.stop <= s.base + s.storage.nbytes()
    )
    if span := next(covering, None):
        storage, offset = span.storage, block.start + offset - span.base
    else:  # the memory is NumPy's
        storage, offset = torch.from_numpy(block.read()[offset:]).untyped_storage(), 0
    with torch.inference_mode(is_inference):
        made = torch.empty(0, dtype=dtype, device=storage.device)
        return made.set_(storage, offset // dtype.itemsize, shape, strides)
