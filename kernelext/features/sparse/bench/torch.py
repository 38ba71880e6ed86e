"""PyTorch's layouts, on the tensor's device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

from kernelext.backends.torch.devices import synchronize
from kernelext.support.wording import count


class TorchSubject:
    formats: tuple[str, ...] = ("csr", "coo", "dense", "bsr", "csc", "bsc")
    refusals: tuple[type[Exception], ...] = (RuntimeError,)

    def __init__(self, tensor: Any) -> None:
        self.matrix, self._device = tensor.detach(), tensor.device
        threads = f"the CPU, with {count(torch.get_num_threads(), 'thread')}"
        self.where = f"PyTorch on {threads if self._device.type == 'cpu' else self._device}"

    def free_bytes(self) -> int:
        if self._device.type == "cuda":
            return int(torch.cuda.mem_get_info(self._device)[0])
        return int(psutil.virtual_memory().available)

    def dense(self, values: np.ndarray) -> Any:
        return self._finished(torch.from_numpy(values).to(self._device, self.matrix.dtype))

    def converter(self, format: str, block: int) -> Callable[[], Any]:
        return lambda: self._finished(self._converted(format, block))

    def multiply(self, matrix: Any, operand: Any) -> Any:
        return self._finished(matrix @ operand)

    def _converted(self, format: str, block: int) -> Any:
        matrix = self.matrix
        if format == "dense":
            return matrix.to_dense()
        # PyTorch takes blocks apart only on the way to COO.
        if format == "coo" or matrix.layout in (torch.sparse_bsr, torch.sparse_bsc):
            matrix = matrix.to_sparse().coalesce()
        size = (block, block) if block else None
        return matrix.to_sparse(layout=getattr(torch, f"sparse_{format}"), blocksize=size)

    def _finished(self, result: Any) -> Any:
        synchronize(self._device)
        return result
