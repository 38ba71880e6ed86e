"""This module carries what autograd keeps on a tensor. A history can't travel, and says so."""

from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.support.errors import UsageError

_NO_HISTORY = (
    "This backward pass reaches a tensor that was computed {}, and its history stayed there. "
    "Put the forward and the backward pass in one cell, or `.detach()` that tensor."
)


class Autograd(NamedTuple):
    """This is all that autograd keeps on a tensor, other than its history."""

    requires_grad: bool
    retains_grad: bool
    grad: Any
    before: Any  # the tables of its hooks
    after: Any


class _Elsewhere(torch.autograd.Function):
    """This stands for a history that is on the other machine."""

    @staticmethod
    def forward(context: Any, tensor: Any, anchor: Any, origin: str) -> Any:
        context.mark_dirty(tensor)
        context.origin = origin
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise UsageError(_NO_HISTORY.format(context.origin))


def autograd_of(tensor: Any) -> Autograd:
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return Autograd(tensor.requires_grad, tensor.retains_grad, grad, *tables)


def set_autograd(tensor: Any, origin: str | None, wanted: Autograd) -> None:
    """`origin` says where the tensor got a history, if it did."""
    with hooks.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
        if origin:
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            with torch.enable_grad():
                marked = tensor.requires_grad_(False) if tensor.is_leaf else tensor
                _Elsewhere.apply(marked, anchor, origin)
        elif tensor.is_leaf:
            tensor.requires_grad_(wanted.requires_grad)
        elif not wanted.requires_grad:
            tensor.detach_()
        if wanted.retains_grad:
            tensor.retain_grad()
        now = autograd_of(tensor)
        if now.grad is not wanted.grad:
            tensor.grad = None if wanted.grad is None else beside(wanted.grad, tensor)
        if now.before is not wanted.before:
            tensor._backward_hooks = wanted.before
        if now.after is not wanted.after and wanted.after is not None:
            tensor._post_accumulate_grad_hooks = wanted.after


def beside(values: Any, tensor: Any) -> Any:
    return values if values.device == tensor.device else values.to(tensor.device)
