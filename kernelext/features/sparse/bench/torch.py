"""This module converts and multiplies PyTorch's sparse layouts, on the tensor's device."""

from typing import Any

import numpy as np
import torch

from kernelext.backends.torch.devices import synchronize
from kernelext.features.sparse.bench.matrix import Converter, TimedMatrix
from kernelext.support.wording import count


class TorchMatrix(TimedMatrix):
    formats = ("csr", "coo", "dense", "bsr", "csc", "bsc")
    refusals = (RuntimeError,)

    def __init__(self, tensor: Any) -> None:
        self.original, self._device = tensor.detach(), tensor.device
        threads = f"the CPU, with {count(torch.get_num_threads(), 'thread')}"
        self.where = f"PyTorch on {threads if self._device.type == 'cpu' else self._device}"

    def free_bytes(self) -> int:
        if self._device.type == "cuda":
            return int(torch.cuda.mem_get_info(self._device)[0])
        return super().free_bytes()

    def dense(self, values: np.ndarray) -> Any:
        return torch.from_numpy(values).to(self._device, self.original.dtype)

    def converter(self, format: str, block: int) -> Converter:
        return lambda: self._converted(format, block)

    def wait(self, result: Any) -> None:
        synchronize(self._device)

    def _converted(self, format: str, block: int) -> Any:
        matrix = self.original
        if format == "dense":
            return matrix.to_dense()
        # PyTorch can convert from a block format only by way of COO.
        if format == "coo" or matrix.layout in (torch.sparse_bsr, torch.sparse_bsc):
            matrix = matrix.to_sparse().coalesce()
        size = (block, block) if block else None
        return matrix.to_sparse(layout=getattr(torch, f"sparse_{format}"), blocksize=size)
