"""This module measures a device's peak arithmetic and memory bandwidth under PyTorch."""

import collections
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernelext.backends.torch.devices import synchronize
from kernelext.backends.torch.state import matmul_precision
from kernelext.features.bench.sampling import STREAM_BYTES, fastest, matrix_size
from kernelext.model import Trace
from kernelext.model.bench import Peaks

_PRODUCT = re.compile(r"mm\b|convolution|attention|linear")


def of_products(trace: Trace) -> Any:
    """Return the floating type that most of the products' FLOPs have, or None if there are none."""
    flops = collections.Counter[str]()
    for name in trace.stages.keys() & {"aten", "aten_backward"}:
        for node in trace.stages[name].nodes:
            if _PRODUCT.search(node.op) and node.dtypes and "float" in node.dtypes[0]:
                flops[node.dtypes[0]] += node.flops or 0
    dtype = getattr(torch, flops.most_common(1)[0][0]) if flops else None
    return dtype if dtype and dtype.itemsize > 1 else None


def main_dtype(tensors: Iterable[Any]) -> Any:
    """Return the floating type that most of the elements have."""
    sizes = collections.Counter({torch.float32: 0})
    for tensor in tensors:
        has_size = not torch.nn.parameter.is_lazy(tensor)
        if has_size and tensor.is_floating_point() and tensor.itemsize > 1:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def of(device: Any, dtype: Any) -> Peaks:
    return _measured(device, dtype, (torch.get_num_threads(), matmul_precision()))


@functools.cache
def _measured(device: Any, dtype: Any, settings: object) -> Peaks:
    def seconds(work: Callable[[], object]) -> float:
        return fastest(work, lambda _: synchronize(device))

    n = matrix_size(device.type == "cpu", dtype.itemsize)
    matrix, result = torch.ones(2, n, n, dtype=dtype, device=device)
    product = seconds(lambda: torch.mm(matrix, matrix, out=result))
    stream = torch.zeros(STREAM_BYTES // 4, dtype=torch.float32, device=device)
    rewrite = seconds(lambda: stream.add_(1))
    return Peaks(2 * n**3 / product, 2 * STREAM_BYTES / rewrite, str(dtype).removeprefix("torch."))
