"""This module runs an operator on the CPU, even one that PyTorch has only for a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import device_only, recurrent

CPU = torch.device("cpu")
_GRADIENTS = ("grad_out", "grad_out_")
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_HALVES = (torch.float16, torch.bfloat16)


def call(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = hooks.tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
    dtype = getattr(args[0], "dtype", None) if args else None
    if op.overloadpacket.__name__ in _PRODUCTS and dtype in _HALVES and "out" not in kwargs:
        # A GPU adds these up in float32, and most CPUs are very slow at half precision.
        result = op(*hooks.tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        narrow = functools.partial(torch.Tensor.to, dtype=dtype)
        return hooks.tree_map_only(torch.Tensor, narrow, result)
    return form(op)(*args, **kwargs)


def form(op: Any) -> Callable[..., Any]:
    """Return a function that computes an operator on CPU tensors. Most are their own."""
    if not isinstance(op, hooks.OpOverload) or op.namespace != "aten" or _has_cpu_kernel(op):
        return op
    if op.__name__.startswith("_scaled_dot_product"):
        return functools.partial(_attention, op)
    if recurrent.is_library_call(op):
        return lambda *args, **kwargs: recurrent.on_host(op, arguments(op, args, kwargs))
    return device_only.FORMS.get(op.name()) or hooks.decomposition_table.get(op, op)


@functools.cache
def _has_cpu_kernel(op: Any) -> bool:
    return bool(hooks._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"))


def arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments that a call gives, by name."""
    names = [argument.name for argument in op._schema.arguments]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _attention(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute fused attention or its gradients. Dropout is left out: the device draws its own."""
    given = arguments(op, args, kwargs)
    mask = given.get("attn_bias", given.get("attn_mask"))
    inputs = [given["query"], given["key"], given["value"]]
    inputs += [mask] * (mask is not None and mask.is_floating_point())
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    with torch.inference_mode(False), torch.enable_grad():  # the first turns autograd back on
        leaves = [each.detach().to(wide, copy=True).requires_grad_() for each in inputs]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = torch.nn.functional.scaled_dot_product_attention(
                *leaves[:3],
                leaves[3] if len(leaves) > 3 else mask,
                is_causal=given.get("is_causal", False),
                scale=given.get("scale"),
                enable_gqa=inputs[0].dim() > 3 and inputs[0].shape[-3] != inputs[1].shape[-3],
            )
        results = [output]
        if gradient := next((name for name in _GRADIENTS if name in given), None):
            results = list(torch.autograd.grad(output, leaves, given[gradient].to(wide)))
    # The other results, such as the log of the sums, are for the backward operator alone.
    args, kwargs = hooks.tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    blank = hooks.tree_map_only(
        torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), op(*args, **kwargs)
    )
    for place, result in zip(blank, results, strict=False):
        if place is not None:
            place.copy_(result.detach())
    return blank
