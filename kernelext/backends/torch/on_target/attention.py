"""This module calls the attention operator that the target would, in place of the CPU's.

It follows scaled_dot_product_attention in aten/src/ATen/native/transformers/attention.cpp.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import attention_rules as rules
from kernelext.targets.table import Target

_ALIGNMENT = 8  # in elements, of flash attention's heads and of the memory-efficient mask's rows
_BLOCKED_FOR_CUDNN = -65504.0  # convert_boolean_attn_mask_cudnn


def attend(
    target: Target,
    refused: Callable[[str], None],
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    assert target.card
    call = rules.Call(q, k, v, attn_mask, dropout_p, is_causal, enable_gqa)
    if not _is_valid(call):
        return NotImplemented
    rest, backend = (dropout_p, is_causal), rules.MATH
    if target.kind != "metal":
        backend, reasons = rules.choose(target.card, call)
        if backend is None:
            refused(" ".join([f"{target.name} has no kernel for this attention.", *reasons]))
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        blocked = _BLOCKED_FOR_CUDNN if backend == rules.CUDNN else -math.inf
        mask = torch.where(mask, 0.0, torch.scalar_tensor(blocked, dtype=q.dtype, device=q.device))
    if backend == rules.FLASH:
        size = q.shape[-1]
        if size % _ALIGNMENT == 0:
            return hooks.flash_attention(q, k, v, *rest, scale=_scale(q, scale))[0]
        padded = (pad(each, (0, -size % _ALIGNMENT)) for each in (q, k, v))
        return hooks.flash_attention(*padded, *rest, scale=_scale(q, scale))[0][..., :size]
    if backend == rules.CUDNN:
        return hooks.cudnn_attention(q, k, v, mask, call.trains, *rest, scale=scale)[0]
    if backend == rules.EFFICIENT:
        mask = mask if mask is None else _aligned(mask).expand(*q.shape[:3], k.shape[2])
        return hooks.efficient_attention(q, k, v, mask, call.trains, *rest, scale=scale)[0]
    if target.kind == "metal" and not (call.trains or dropout_p):
        if enable_gqa and q.shape[-3] > k.shape[-3]:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        return hooks.mps_attention(q, k, v, mask, *rest, scale=scale)[0]
    return hooks.math_attention(q, k, v, mask, *rest, scale=scale, enable_gqa=enable_gqa)[0]


def _is_valid(call: rules.Call) -> bool:
    """PyTorch deals with mixed dtypes and empty tensors before it asks any device."""
    q, k, v, mask = call[:4]
    masks = (torch.bool, torch.float32, q.dtype)
    is_typed = q.dtype == k.dtype == v.dtype and (mask is None or mask.dtype in masks)
    return is_typed and all(t.dim() >= 2 and not t.is_nested and t.numel() for t in (q, k, v))


def _scale(q: Any, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _aligned(mask: Any) -> Any:
    """This is preprocess_mask. It pads wherever a stride is symbolic."""
    steps = mask.stride()[:-1]
    if mask.stride(-1) == 1 and all(type(s) is int and s % _ALIGNMENT == 0 for s in steps):
        return mask
    width = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
