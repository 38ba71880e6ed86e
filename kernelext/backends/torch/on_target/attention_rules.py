"""This module picks the kernel that an NVIDIA or AMD card would run for attention.

PyTorch chooses in C++, by asking the real card. These are the rules of its
aten/src/ATen/native/transformers/cuda/sdp_utils.cpp and sdp_utils_cpp.h, for dense tensors. Each
comment names the function there that states a rule, and each rule yields why a kernel is out.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from kernelext.backends.torch import hooks
from kernelext.cell import framework
from kernelext.targets.card import Card

CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_CUDNN_LAST, _CUDNN_FIRST = [FLASH, EFFICIENT, MATH, CUDNN], [CUDNN, FLASH, EFFICIENT, MATH]
_LARGE = ("sm_90", "sm_100")
_MOST_IN_GRID = 65535
# These releases of torch are the first with a rule. The last is the first to bring cuDNN 9.23.
_SIXTEENTHS_SINCE, _OFFSETS_SINCE, _GROUPS_SINCE, _WIDE_HEADS_SINCE = "2.12", "2.13", "2.14", "2.14"

_defaults = [[_CUDNN_LAST, _CUDNN_FIRST]]  # the last has the orders that no user has asked for


class Call(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any
    dropout: float
    is_causal: bool
    is_grouped: bool

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self[:3])


def choose(card: Card, call: Call) -> tuple[Any, list[str]]:
    """Return the kernel, or else None and why each one that is turned on is out."""
    rules = {
        CUDNN: ("cuDNN", cuda.cudnn_sdp_enabled, _cudnn),
        FLASH: ("Flash", cuda.flash_sdp_enabled, _flash),
        EFFICIENT: ("Memory-efficient", cuda.mem_efficient_sdp_enabled, _efficient),
        MATH: ("", cuda.math_sdp_enabled, lambda *_: iter(())),
    }
    reasons = []
    for backend in _order():  # select_sdp_backend
        title, is_on, rule = rules[backend]
        if is_on():
            if (reason := next(rule(card, call), None)) is None:
                return backend, []
            reasons.append(f"{title} attention {reason}.")
    return None, reasons


@contextlib.contextmanager
def ordered_for(card: Card) -> Iterator[None]:
    """Set the order in which the card tries the kernels, as priority_order does on first use."""
    before, is_users = hooks._get_sdp_priority_order(), has_users_order()
    # check_prefer_cudnn_attention
    is_demoted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    _defaults.append([_CUDNN_FIRST if card.arch in _LARGE and not is_demoted else _CUDNN_LAST])
    try:
        if not is_users:
            others = [each for each in before if SDPBackend(each) not in _CUDNN_LAST]
            hooks._set_sdp_priority_order([*map(int, _defaults[-1][0]), *others])
        yield
    finally:
        _defaults.pop()
        hooks._set_sdp_priority_order(before)


def has_users_order() -> bool:
    """Say whether `sdpa_kernel(set_priority=True)` has changed that order."""
    return _order() not in _defaults[-1]


def _order() -> list[Any]:
    order = map(SDPBackend, hooks._get_sdp_priority_order())
    return [each for each in order if each in _CUDNN_LAST]


def _since(release: str) -> bool:
    return framework.is_between("torch", release, "999")


def _is_amd(card: Card) -> bool:
    return card.arch.startswith("gfx")


def _halves(card: Card) -> tuple[Any, ...]:  # check_dtypes_low_precision
    return (torch.float16, torch.bfloat16) if card.capability >= (8, 0) else (torch.float16,)


def _dense(call: Call, dtypes: tuple[Any, ...], takes_groups: bool = True) -> Iterator[str]:
    """Yield the reasons that all three kernels share."""
    q, k, v, mask = call[:4]
    if any(t.dim() != 4 for t in (q, k, v)):  # check_tensor_shapes
        yield "needs a query, key and value with four dimensions"
    if q.dtype not in dtypes:  # check_tensor_dtype
        yield f"doesn't take {str(q.dtype).removeprefix('torch.')}"
    # check_batch_size_and_num_heads_dense
    if any(t.shape[0] != q.shape[0] for t in (k, v)):
        yield "needs one batch size"
    if any(t.shape[1] != q.shape[1] for t in (k, v)):
        is_shared = _since(_GROUPS_SINCE) and k.shape[1] == v.shape[1] == 1
        if not (takes_groups and (call.is_grouped or is_shared)):
            yield "needs as many key heads as query heads"
    # check_last_dim_stride_equals_1_dense
    if any(t.stride(-1) != 1 for t in (q, k, v, mask) if t is not None):
        yield "needs a stride of 1 in the last dimension"


def _flash(card: Card, call: Call) -> Iterator[str]:
    """This is can_use_flash_attention."""
    q, k, v = call[:3]
    if card.capability < (8, 0):  # check_flash_attention_hardware_support
        yield "needs compute capability 8.0"
    yield from _dense(call, _halves(card))
    if call.mask is not None:  # check_for_attn_mask
        yield "takes no mask"
    size, most = q.shape[-1], 512 if _is_amd(card) else 256  # check_head_dim_size_flash
    if size > most or v.shape[-1] != size:
        yield f"needs one head size, of at most {most}"
    if k.shape[1] != v.shape[1]:  # check_grouped_query_attention
        yield "needs as many value heads as key heads"
    if call.is_causal and q.shape[2] != k.shape[2]:  # check_flash_causal_non_square_seqlens
        yield "is causal only with as many keys as queries"
    # check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120
    is_small = (8, 6) <= card.capability <= (8, 9) or card.capability[0] == 12
    if is_small and call.trains and size > 192 and (call.dropout or size <= 224):
        yield "can't train with this head size on this card"


def _efficient(card: Card, call: Call) -> Iterator[str]:
    """This is can_use_mem_efficient_attention."""
    q, k, v, mask = call[:4]
    takes_groups = _since(_GROUPS_SINCE) and not _is_amd(card)
    yield from _dense(call, (*_halves(card), torch.float32), takes_groups)
    if k.shape[1] != v.shape[1]:  # check_grouped_query_attention
        yield "needs as many value heads as key heads"
    # check_head_dim_size_mem_efficient and minimum_gemm_alignment
    step = 8 if q.element_size() == 2 else 4 if card.capability >= (8, 0) else 1
    if q.shape[-1] % step or v.shape[-1] % step:
        yield f"needs head sizes that are multiples of {step}"
    if _is_amd(card):
        if max(q.shape[-1], v.shape[-1]) > 512:  # aotriton_max_hdim
            yield "needs head sizes of at most 512"
        if mask is not None and mask.dtype not in (torch.bool, q.dtype):
            yield "needs a mask of booleans, or of the query's dtype"
    # check_data_ptr_alignment_mem_efficient
    is_checked = not _is_amd(card) and card.capability >= (8, 0) and _since(_OFFSETS_SINCE)
    if is_checked and any(t.storage_offset() % step for t in (q, k, v)):
        yield f"needs tensors that start at a multiple of {step} elements"


def _cudnn(card: Card, call: Call) -> Iterator[str]:
    """This is can_use_cudnn_attention."""
    q, k, v, mask = call[:4]
    if _is_amd(card) or card.capability < (8, 0):  # check_cudnn_hardware_support
        yield "needs an NVIDIA card of compute capability 8.0"
    yield from _dense(call, _halves(card))
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and is_strict:  # check_cudnn_deterministic
        yield "isn't deterministic"
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        yield "needs a mask with two or four dimensions and no gradient"  # check_attn_mask_shape
    if _since(_SIXTEENTHS_SINCE) and call.dropout * 16 % 1:  # check_cudnn_dropout
        yield "takes only dropout in sixteenths"
    # check_cudnn_tensor_shapes. Head size 256 needs a cuDNN above 9.22.
    sizes, is_large = (q.shape[-1], v.shape[-1]), card.arch in _LARGE
    is_wide = is_large and _since(_WIDE_HEADS_SINCE)
    is_listed = (is_large and sizes == (192, 128)) or (is_wide and sizes == (256, 256))
    most = 256 if is_wide and not call.trains else 128  # check_cudnn_d256_bprop_head_dim
    if (max(sizes) > most and not is_listed) or any(size % 8 for size in sizes):
        yield f"needs head sizes that are multiples of 8, up to {most}"
    if k.shape[2] == 1 or (q.shape[2] == 1 and call.dropout):
        yield "needs more than one key, and with dropout more than one query"
    is_affected = card.arch == "sm_100" and framework.is_between("torch", "2.14", "2.14")
    if is_affected and q.shape[2] == 1:  # check_cudnn_sdpa_decode
        yield "can't decode on this card with cuDNN 9.24"
    if max(q.shape[:2]) > _MOST_IN_GRID:
        yield f"takes at most {_MOST_IN_GRID} batches and heads"
