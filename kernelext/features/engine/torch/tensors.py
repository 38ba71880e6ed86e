"""This module pickles a tensor as bytes and a geometry, with no device. It arrives on the CPU.

So what a CUDA engine returns needs no CUDA, and an `mps` tensor needs no Apple GPU there.
"""

from typing import Any

import torch

from kernelext.features.engine.packing import Packer, Refused
from kernelext.features.engine.parcels import Call
from kernelext.features.engine.torch import lasting
from kernelext.features.engine.torch.autograd import Autograd, autograd_of, set_autograd
from kernelext.features.engine.torch.memory import TensorSpan, tensor_at


def is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: Any) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.device.type in ("lazy", "xla")
    is_special = is_special or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (is_special or is_wrapper(tensor))


def reduce_tensor(packer: Packer, tensor: Any) -> Any:
    if hasattr(tensor, "device_mesh"):
        raise Refused("It is one rank's part, and belongs to this process's group.")
    packer.packages.add("torch")
    attributes = dict(vars(tensor))
    if not is_wrapper(tensor):
        shell = lasting.shell_for(packer, tensor)
        made: Any = _tensor, (shell, type(tensor), values_of(packer, tensor))
    elif hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        made = (
            _unflattened,
            (type(tensor), parts, context, _plain(tensor.shape), _plain(tensor.stride())),
        )
        attributes = {name: each for name, each in attributes.items() if name == "_is_param"}
    else:
        return None
    state = attributes, None if tensor.is_leaf else packer.origin, autograd_of(tensor)
    return *made, state, None, None, _fill_tensor


def _plain(sizes: Any) -> tuple[int, ...]:
    """A jagged tensor's sizes are symbols, which it makes again from its offsets."""
    return tuple(size if isinstance(size, int) else -1 for size in sizes)


def _unflattened(kind: Any, parts: Any, context: Any, shape: Any, strides: Any) -> Any:
    return kind.__tensor_unflatten__(parts, context, torch.Size(shape), strides)


def values_of(packer: Packer, tensor: Any, original: Any = None) -> Call:
    """Return what arrives as a plain tensor with these values, and with no history."""
    plain = tensor.detach()
    if not is_dense(plain):
        if plain.is_meta:
            raise Refused("A sparse tensor on `meta` has no indices to send.")
        if is_dense(plain := plain.cpu().resolve_conj().resolve_neg()):
            return values_of(packer, plain, tensor.detach())
        make, arguments = plain.__reduce_ex__(5)
        return Call(make if plain.layout == torch.strided else _sparse, arguments)
    about = plain.dtype, tuple(plain.shape), plain.stride(), plain.is_inference()
    if plain.is_meta or not plain.numel():
        return Call(_without_memory, ("meta" if plain.is_meta else "cpu", *about))
    span = TensorSpan.of(plain)
    span.original = original
    return Call(tensor_at, (packer.place(span), *about))


def _without_memory(device: str, dtype: Any, shape: Any, strides: Any, is_inference: bool) -> Any:
    with torch.inference_mode(is_inference):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _sparse(layout: Any, parts: tuple[Any, ...]) -> Any:
    """Torch's own function for this would keep the tensor in a list, until a `torch.load`."""
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=False)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)


def _tensor(shell: Any, kind: type, values: Any) -> Any:
    if shell is not None:
        shell.data, values = values, shell
    values.__class__ = kind
    return values


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], str | None, Autograd]) -> None:
    attributes, origin, autograd = state
    vars(tensor).update(attributes)
    set_autograd(tensor, origin, autograd)
