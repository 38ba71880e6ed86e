"""This module puts what the notebook holds on the target, for one trace. Use it in a snapshot."""

import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils import data

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.sharding import placements
from kernelext.cell.reach import Reach
from kernelext.cell.request import is_within

_GPU = re.compile(r"(cuda|mps)(:\d*)?")
_MEANS_THE_HOST = re.compile(r"cpu|host|offload", re.IGNORECASE)


def on_host(reach: Reach) -> set[int]:
    """Return the ids of the tensors that are on the CPU on a machine with a GPU too."""
    sources = (data.Dataset, data.Sampler, data.DataLoader)
    labels = [label for label, value in reach.objects.values() if issubclass(type(value), sources)]
    state = torch.get_rng_state()
    ids = {
        key
        for key, (label, tensor) in reach.arrays["torch"].items()
        if any(is_within(label, source) for source in labels)
        or (tensor.dtype == state.dtype and not tensor.is_nested and tensor.shape == state.shape)
    }
    for _, optimizer in reach.objects.values():
        is_optimizer = issubclass(type(optimizer), torch.optim.Optimizer)
        for group in optimizer.param_groups if is_optimizer else ():
            if not (group.get("capturable") or group.get("fused")):
                ids |= {id(optimizer.state.get(p, {}).get("step")) for p in group["params"]}
    tensors = reach.arrays["torch"]
    return {key for key in ids if key in tensors and tensors[key].value.is_cpu}


def names_a_gpu(reach: Reach) -> bool:
    """Say whether the user's code was written for a GPU, and so moves its own new tensors there."""
    named = [
        *reach.mentions,
        *reach.strings,
        *(str(value) for *_, value in device_variables(reach)),
    ]
    return any(map(_GPU.fullmatch, named))


def rename_devices(reach: Reach, device: Any) -> None:
    """Have a variable such as `device = "cpu"`, from an earlier cell, name the target."""
    for holder, key, value in list(device_variables(reach)):
        reach.put(holder, key, device.type if isinstance(value, str) else device)


def device_variables(reach: Reach) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the holder, the key and the value of each variable that names a device."""
    for holder in reach.holders:
        for key, value in holder.items():
            if type(value) is torch.device or (type(value) is str and "dev" in str(key).lower()):
                is_device = str(value) in ("cpu", "meta") or _GPU.fullmatch(str(value))
                if is_device and not _MEANS_THE_HOST.search(str(key)):
                    yield holder, key, value


def move(
    reach: Reach,
    device: Any,
    is_real: bool,
    on_history: Callable[[str], None],
    offloaded: Collection[int] = (),
) -> set[int]:
    """Give the cell a tensor on `device` for each that isn't there, and return the originals' ids.

    With `is_real` those are real copies. `on_history` is given the label of a tensor from an
    earlier cell if a backward pass reaches it, since that cell's operations can't follow it.
    The tensors with the ids in `offloaded` get stand-ins on the CPU.
    """
    storages: dict[int, Any] = {}
    kept = on_host(reach)

    def moved(tensor: Any, device: Any) -> Any:
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            parts = {k: moved(v, device) if torch.is_tensor(v) else v for k, v in parts.items()}
            return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        with torch.inference_mode(tensor.is_inference()), hooks.DisableTorchFunction():
            if is_real and not tensor.is_meta:
                return tensor.detach().to(device)
            return stand_ins.of(tensor, device, storages)

    new = {}
    for key, (label, tensor) in reach.arrays["torch"].items():
        is_there = is_real and tensor.device.type == device.type
        if not (key in kept or is_there) and _can_move(tensor):
            there = moved(tensor, torch.device("cpu") if key in offloaded else device)
            new[key] = _like(tensor, there, functools.partial(on_history, label))
    for key, stand_in in new.items():
        tensor = reach.arrays["torch"][key].value
        if tensor.is_leaf and id(tensor.grad) in new:
            stand_in.grad = new[id(tensor.grad)]
        # A subclass has made its own attributes anew.
        own = set(vars(stand_in)) if hasattr(tensor, "__tensor_flatten__") else ()
        attributes = {k: v for k, v in vars(tensor).items() if k not in own}
        vars(stand_in).update({k: new.get(id(v), v) for k, v in attributes.items()})
    reach.replace(new)
    return set(new)


def _can_move(tensor: Any) -> bool:
    with hooks.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    has_rules = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_opaque = has_rules and not hasattr(tensor, "__tensor_flatten__")
    is_usable = is_dense and not is_opaque and tensor.device.type != "lazy"
    with hooks.DisableTorchFunction():
        return is_usable and not stand_ins.is_freed(placements.local(tensor))


def _like(tensor: Any, new: Any, on_history: Callable[[], None]) -> Any:
    """Give a moved tensor its original's class, place in autograd, and hooks."""
    with torch.inference_mode(tensor.is_inference()), hooks.DisableTorchFunction():
        new.requires_grad_(tensor.requires_grad)
        if not tensor.is_leaf:
            new.register_hook(lambda _: on_history())
            with torch.enable_grad(), stand_ins.on_shapes_alone():
                new = hooks.unsafe_view(new, new.shape)
        for hook in (tensor._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
    if hasattr(tensor, "_is_param"):
        new._is_param = True
    new.__class__ = type(tensor)
    return new


def turned_off(reach: Reach, kind: type) -> Iterator[tuple[str, Any]]:
    """Yield each autocast or GradScaler for CUDA that is off, as it turns itself with no GPU."""
    for label, value in reach.objects.values():
        is_off = issubclass(type(value), kind) and not value._enabled
        if is_off and "cuda" in (vars(value).get("device"), vars(value).get("_device")):
            yield label, value


def turn_on(scaler: Any) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.amp.GradScaler.__init__(scaler, "cpu")  # it follows its tensors, wherever they are
