"""This module says why a real device would raise for an operator or a tensor, if it would."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from kernelext.backends.torch import native_functions
from kernelext.targets import occupancy
from kernelext.targets.table import Target

_FLOAT8_PRODUCTS = ("_scaled_mm", "_scaled_grouped_mm")
_ON_THE_CPU = {"embedding_renorm_"}  # aten/src/ATen/mps/MPSFallback.mm sends it there
_NOT_IN_METAL = ("float64", "complex128", "float8")


def of_operator(op: Any, dtypes: Iterable[Any], target: Target) -> str | None:
    """Judge a call of an operator, by the dtypes of its arguments."""
    if not target.card or op.namespace != "aten":
        return None
    keys = native_functions.dispatch_keys(op.__name__.removesuffix(".default"))
    short = op.overloadpacket.__name__
    has_kernel = any(key == target.device_type.upper() or "Composite" in key for key in keys)
    if keys & {"CPU", "CUDA"} and not has_kernel:
        if target.kind != "metal":
            return f"PyTorch has no GPU kernel for `{short}`. Call it on a CPU tensor."
        if short not in _ON_THE_CPU and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") == "0":
            return (
                f"PyTorch has no Metal kernel for `{short}`. Call it on a CPU tensor, or start "
                "Jupyter with PYTORCH_ENABLE_MPS_FALLBACK=1."
            )
    if short.startswith(_FLOAT8_PRODUCTS):  # aten/src/ATen/native/cuda/ScaledBlas.cpp
        eights = [
            each for each in map(_name, dtypes) if each.startswith(("float8_e4", "float8_e5"))
        ]
        if target.kind == "cuda" and target.card.capability < (8, 9):
            return (
                f"A float8 product needs compute capability 8.9, which {target.name} lacks. "
                "Use bfloat16 or float16, or a newer card."
            )
        if target.card.arch == "gfx942" and not all(each.endswith("fnuz") for each in eights):
            return f"{target.name} multiplies only the `fnuz` kinds of float8. Cast to one of them."
    return None


def of_dtype(dtype: Any, what: str, target: Target) -> str | None:
    if target.kind == "metal" and _name(dtype).startswith(_NOT_IN_METAL):
        return not_in_metal(dtype, what)
    return None


def not_in_metal(dtype: Any, what: str) -> str:
    name, nearest = _name(dtype), "complex64" if dtype.is_complex else "float32"
    nearest = nearest if dtype.is_complex or dtype.is_floating_point else "int64"
    return f"Metal has no {name}, and {what} is {name}. Use {nearest}."


def of_block(kernel: str, block: occupancy.Block, resource: str, target: Target) -> str:
    """Say why a core has too little of a resource for even one block."""
    assert target.card
    threads = block.warps * target.card.warp_size
    if resource == "shared memory":
        needed, most = f"{block.shared_bytes:,} bytes of shared memory", target.card.shared_bytes
        advice = "Use smaller blocks, or fewer stages."
    elif resource == "tensor memory":
        needed, most = (
            f"{block.tensor_columns:,} columns of tensor memory",
            occupancy.TENSOR_COLUMNS,
        )
        advice = "Use smaller blocks."
    elif resource == "warps":
        needed, most, advice = f"{threads:,} threads", occupancy.MOST_THREADS, "Use fewer warps."
    else:
        return (
            f"`{kernel}` needs {block.registers} registers for each of {threads:,} threads, which "
            f"is more than {target.name} gives a block. Use fewer warps."
        )
    return f"`{kernel}` needs {needed}, and {target.name} gives a block {most:,}. {advice}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
