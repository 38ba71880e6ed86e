"""This module picks the attention operator that the target would, in place of the CPU's.

PyTorch makes this choice in C++, by asking the real device. These are its usual rules.
"""

from typing import Any

import torch
from torch.backends import cuda

from kernelext.backends.torch import hooks
from kernelext.targets.table import Target


def attend(
    target: Target,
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
    training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    backend = _choose(target, q, k, v, attn_mask, dropout_p, is_causal, training)
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool and backend != "mps":
        blocked = torch.finfo(q.dtype).min if backend == "cudnn" else float("-inf")
        mask = torch.where(mask, 0.0, torch.scalar_tensor(blocked, dtype=q.dtype, device=q.device))
    rest = (dropout_p, is_causal)
    if backend == "flash":
        return hooks.flash_attention(q, k, v, *rest, scale=scale)[0]
    if backend == "cudnn":
        return hooks.cudnn_attention(q, k, v, mask, training, *rest, scale=scale)[0]
    if backend == "efficient":
        mask = mask if mask is None else _aligned(mask).expand(*q.shape[:3], k.shape[2])
        return hooks.efficient_attention(q, k, v, mask, training, *rest, scale=scale)[0]
    if backend == "mps":
        if enable_gqa:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        return hooks.mps_attention(q, k, v, mask, *rest, scale=scale)[0]
    return hooks.math_attention(q, k, v, mask, *rest, scale=scale, enable_gqa=enable_gqa)[0]


def _choose(
    target: Target, q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, training: bool
) -> str:
    if target.kind == "metal":
        return "math" if training or dropout else "mps"
    assert target.card is not None
    major = target.card.capability[0]
    if any(t.dim() != 4 or t.stride(-1) != 1 or t.shape[0] != q.shape[0] for t in (q, k, v)):
        return "math"
    half = q.dtype == torch.float16 or (q.dtype == torch.bfloat16 and major >= 8)
    size = q.shape[-1]
    fast = half and major >= 8 and size % 8 == 0 and v.shape[-1] == size
    prefers_cudnn = target.card.arch in ("sm_90", "sm_100")
    trains_mask = mask is not None and mask.requires_grad
    cudnn = fast and target.kind == "cuda" and size <= 128 and not trains_mask
    flash = fast and size <= 256 and mask is None and (not causal or q.shape[2] == k.shape[2])
    is_aligned = size % (8 if half else 4 if major >= 8 else 1) == 0
    efficient = (half or q.dtype == torch.float32) and is_aligned and q.shape[1] == k.shape[1]
    usable = {
        "cudnn": cudnn and prefers_cudnn and k.shape[2] > 1 and cuda.cudnn_sdp_enabled(),
        "flash": flash and cuda.flash_sdp_enabled(),
        "efficient": efficient and cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    return next((name for name, ok in usable.items() if ok), "cudnn" if cudnn else "math")


def _aligned(mask: Any) -> Any:
    """Pad a mask, as the memory-efficient kernel wants each row to start on a multiple of 8."""
    if mask.stride(-1) == 1 and all(step % 8 == 0 for step in mask.stride()[:-1]):
        return mask
    width = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, 8 - width % 8))[..., :width]
