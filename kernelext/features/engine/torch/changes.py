"""This module finds what a cell did to tensors other than to their bytes, and repeats that."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.features.engine.packing import Packer
from kernelext.features.engine.torch.autograd import Autograd, autograd_of, beside, set_autograd
from kernelext.features.engine.torch.objects import is_attributes_alone
from kernelext.features.engine.torch.tensors import is_dense, is_wrapper, values_of


class _State(NamedTuple):
    geometry: Any  # For a tensor that isn't dense, this is a signature of its contents.
    history: Any
    autograd: Autograd


def is_followed(value: Any) -> bool:
    """Say whether `state` and `steps` follow this object, beside its attributes."""
    if issubclass(type(value), torch.Tensor):
        return not is_wrapper(value) or hasattr(value, "__tensor_flatten__")
    return is_attributes_alone(value)


def state(value: Any, signature: Callable[[Any], Any]) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    with hooks.DisableTorchFunction():
        if is_dense(value):
            geometry: Any = (
                value.device,
                value.dtype,
                value.size(),
                value.stride(),
                value.data_ptr(),
            )
        else:
            geometry = None if is_wrapper(value) else signature(value.detach())
        return _State(geometry, value.grad_fn, autograd_of(value))


def steps(
    packer: Packer, states: list[tuple[Any, Any]], signature: Callable[[Any], Any]
) -> Iterator[tuple[Any, ...]]:
    """Yield the function, the target and the arguments that repeat each change since `states`."""
    tensors = [(each, before, state(each, signature)) for each, before in states if before]
    for tensor, before, now in tensors:
        if now.geometry != before.geometry:
            with hooks.DisableTorchFunction():
                values = values_of(packer, tensor)
            yield _set_values, tensor, (values,)
    for tensor, before, now in tensors:  # afterwards, when each gradient fits its tensor
        origin = None if now.history in (None, before.history) else packer.origin
        if origin or not all(map(operator.is_, now.autograd, before.autograd)):
            yield set_autograd, tensor, (origin, now.autograd)


def _set_values(tensor: Any, values: Any) -> None:
    with hooks.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout in (torch.strided, torch.sparse_coo):
            tensor.data = beside(values, tensor)
        else:
            tensor.resize_as_sparse_(values).copy_(values)


def settle(objects: list[Any], old: set[int]) -> None:
    """Move an optimizer's new state beside its parameter, or the next plain step would fail."""
    for optimizer in (each for each in objects if issubclass(type(each), torch.optim.Optimizer)):
        for group in optimizer.param_groups:
            on_host = () if group.get("capturable") or group.get("fused") else ("step",)
            for parameter in group["params"]:
                kept = optimizer.state.get(parameter, {})
                for key, value in kept.items():
                    is_new = isinstance(value, torch.Tensor) and id(value) not in old
                    if is_new and key not in on_host:
                        kept[key] = beside(value, parameter)
