"""This module reads the buffers of a PyTorch tensor of any layout, on any device."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kernelext.backends.torch import hooks
from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage
from kernelext.support.errors import UsageError


class _Copies(Host):
    def array(self, original: Any) -> np.ndarray:
        """Copy it, because `numpy()` on the user's own tensor would forbid resizing it for good."""
        dtype = original.dtype
        if dtype == torch.complex32:
            dtype = torch.complex64
        elif dtype.is_floating_point and dtype.itemsize <= 2 and dtype != torch.float16:
            dtype = torch.float32  # NumPy has no bfloat16 or float8, and this is exact
        elif dtype == torch.int64 and original.numel() and _fits_32_bits(original):
            dtype = torch.int32
        copy = original.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        array: np.ndarray = copy.resolve_conj().resolve_neg().numpy()
        return array


def read_torch(tensor: Any) -> Storage:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError("This parameter has no values until its module is first called.")
    if isinstance(tensor, torch.masked.MaskedTensor):
        raise UsageError("This is a masked tensor. Pass `.get_mask()` or `.to_tensor(0)`.")
    if re.search(r"bits|_x2|int[1-7]$", str(tensor.dtype)) and not tensor.is_quantized:
        raise UsageError(f"{tensor.dtype} packs its values, and PyTorch can't convert it.")
    tensor, host = tensor.detach(), _Copies()
    name = str(tensor.layout).removeprefix("torch.").removeprefix("sparse_")
    if tensor.is_meta:
        raise UsageError("This tensor is on the `meta` device, so it has no entries to show.")
    if isinstance(tensor, torch.sparse.SparseSemiStructuredTensor):
        raise UsageError("A semi-structured tensor is packed for its kernel. Pass `.to_dense()`.")
    if tensor.is_quantized:
        raise UsageError("This tensor is quantized. Pass `.dequantize()`.")
    if tensor.is_nested or name not in ("strided", "coo", "csr", "csc", "bsr", "bsc"):
        kind = "nested" if tensor.is_nested else name
        raise UsageError(f"Expected a dense or sparse tensor, not a {kind} one.")
    if name == "strided":
        return host.dense("torch tensor", tensor)
    about: dict[str, Any] = {
        "format": name,
        "kind": f"torch sparse_{name}",
        "shape": tuple(tensor.shape),
    }
    about["n_dense"] = tensor.dense_dim()
    if name == "coo":
        claims = dict.fromkeys(("duplicate", "unsorted") * tensor.is_coalesced(), "is_coalesced()")
        hooks.SPARSE.require()
        indices, values = tensor._indices(), ("values", tensor._values())
        storage = host.coordinates([("indices", indices.T)], values, claims=claims, **about)
        storage.indices = (replace(storage.indices[0], shape=tuple(indices.shape)),)
        return storage
    by_column, values = name.endswith("c"), tensor.values()
    names = ("ccol_indices", "row_indices") if by_column else ("crow_indices", "col_indices")
    pointers, indices = ((each, getattr(tensor, each)()) for each in names)
    n_batch = pointers[1].ndim - 1
    about |= {"n_batch": n_batch, "by_column": by_column, "slack": False}
    about |= {"block": tuple(values.shape[n_batch + 1 :][:2])} if name[0] == "b" else {}
    return host.compressed(pointers, indices, ("values", values), **about)


def _fits_32_bits(tensor: Any) -> bool:
    return bool(tensor.min() >= -(2**31) and tensor.max() < 2**31)
