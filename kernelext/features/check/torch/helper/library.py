"""This module stands in for calls into cuBLAS, cuDNN or MPS while a GPU is emulated."""

import functools
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.emulators.fault import Fault

_GRADIENTS = ("grad_out", "grad_out_")


def on_cpu(op: Any) -> Any:
    """Return the CPU's form of an operator. Only a GPU's attention operators need another."""
    name = getattr(op, "__name__", "")
    fused = name.startswith("_scaled_dot_product") and "_for_cpu" not in name
    return functools.partial(_attention, op) if fused else op


def restrided(tensor: Any, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Any:
    """Give a result the strides of the device's library, which the following kernels count on."""
    if tuple(tensor.shape) != tuple(size):
        message = f"The CPU's operator gives shape {list(tensor.shape)}, and the device's {size}."
        raise Fault("unsupported", message)
    if all(n < 2 or a == b for n, a, b in zip(size, tensor.stride(), stride, strict=True)):
        return tensor
    return torch.empty_strided(size, stride, dtype=tensor.dtype).copy_(tensor)


def _attention(op: Any, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("dropout_p"):
        raise Fault("unsupported", "Not comparable: attention draws its own dropout on the device.")
    mask = given.get("attn_bias", given.get("attn_mask"))
    inputs = [given["query"], given["key"], given["value"]]
    inputs += [mask] * (mask is not None and mask.is_floating_point())
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    with torch.enable_grad():
        leaves = [each.detach().to(wide).requires_grad_() for each in inputs]
        results = [
            torch.nn.functional.scaled_dot_product_attention(
                *leaves[:3],
                leaves[3] if len(leaves) > 3 else mask,
                is_causal=given.get("is_causal", False),
                scale=given.get("scale"),
                enable_gqa=inputs[0].dim() > 3 and inputs[0].shape[-3] != inputs[1].shape[-3],
            )
        ]
    if gradient := next((name for name in _GRADIENTS if name in given), None):
        results = list(torch.autograd.grad(results, leaves, given[gradient].to(wide)))
    # The other results, such as the log of the sums, are for the backward operator alone.
    args, kwargs = hooks.tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    blank = hooks.tree_map_only(
        torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), op(*args, **kwargs)
    )
    for place, result in zip(blank, results, strict=False):
        if place is not None:
            place.copy_(result.detach())
    return blank
