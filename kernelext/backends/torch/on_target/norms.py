"""This module picks the target's operator for a normalization, whichever build of torch this is."""

from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.targets.table import Target

_aten = torch.ops.aten
_MOST_FOR_CUDNN = {True: 880_801, False: 65_535}  # the batch size, by whether it is training


def batch_norm(target: Target, refused: Callable[[str], None], *args: Any) -> Any:
    """This is _select_batch_norm_backend, in aten/src/ATen/native/Normalization.cpp."""
    x, weight, bias, mean, variance, training, *_, is_enabled = args
    # The compilers decompose all three alike, and PyTorch words the error for missing statistics.
    is_plain = stand_ins.contents(x) and x.numel() and (mean is None) == (variance is None)
    if target.kind == "metal" or not (is_plain and (training or mean is not None)):
        return NotImplemented
    is_usable = is_enabled and weight is not None and bias is not None and x.dim() >= 3
    is_usable = is_usable and weight.dtype not in (torch.float16, torch.bfloat16)
    if is_usable and target.kind == "rocm":
        if x.dtype != torch.float64 and x.dim() <= 5 and x.is_contiguous():
            return _aten.miopen_batch_norm(*args[:-1])[0]
    elif is_usable and x.dtype != torch.bfloat16 and len(x) <= _MOST_FOR_CUDNN[training]:
        return _aten.cudnn_batch_norm(*args[:-1])[0]
    return _aten.native_batch_norm(*args[:-1])[0]


def rms_norm(
    target: Target,
    refused: Callable[[str], None],
    x: Any,
    shape: Any,
    weight: Any = None,
    eps: float | None = None,
) -> Any:
    """This is rms_norm_symint, in aten/src/ATen/native/layer_norm.cpp. Metal's can't train."""
    trains = torch.is_grad_enabled() and (
        x.requires_grad or getattr(weight, "requires_grad", False)
    )
    if target.kind != "metal" or not (trains or weight is None):
        return NotImplemented
    composite = hooks.DispatchKey.CompositeImplicitAutograd
    return hooks.fused_rms_norm._op_dk(composite, x, shape, weight, eps)[0]
