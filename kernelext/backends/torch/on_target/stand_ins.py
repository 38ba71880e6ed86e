"""A stand-in is a plain tensor that is on the target for all who ask, in Python and in C++.

It has no memory there. Its storage carries `Contents` instead, and `dispatch.py` carries out each
operator on it. Code that reaches for its memory gets an error, never a bad pointer.
"""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.values import Contents, Layout, View

NO_MEMORY = "Cannot access data pointer"  # how PyTorch's error for that starts
_KEY = "kernelext_contents"

registers: list[MutableMapping[int, Any]] = []  # the last gets each new stand-in, by its id


class _Bare(torch.Tensor):
    """PyTorch makes a tensor with no memory only for a subclass that has this method."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any) -> Any:
        return NotImplemented


def new(layout: Layout, nbytes: int, device: Any, contents: Contents) -> Any:
    """Return a stand-in with a storage of its own."""
    with hooks._DisableTorchDispatch(), hooks.DisableTorchFunction():
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        tensor.data = hooks._make_wrapper_subclass(
            _Bare, *layout[:3], dtype=layout.dtype, device=device, storage_size=nbytes
        )
        hooks._set_throw_on_mutable_data_ptr(tensor)
        write(tensor, contents)
    return registered(tensor)


def registered(tensors: Any) -> Any:
    for tensor in hooks.tree_leaves(tensors) if registers else ():
        registers[-1][id(tensor)] = tensor
    return tensors


def of(tensor: Any, device: Any, storages: dict[int, Any] | None = None) -> Any:
    """Return a stand-in for a real or `meta` tensor, whose memory it will never write to.

    Tensors that are given the same `storages` share memory if their originals do.
    """
    storages = {} if storages is None else storages
    with hooks.DisableTorchFunction():
        real, layout = tensor.untyped_storage(), Layout.of(tensor)
        contents = Contents(None if tensor.is_meta else real)
        flags = tensor.is_conj(), tensor.is_neg()
    stand_in = new(layout, real.nbytes(), device, contents)
    if (first := storages.setdefault(real._cdata, stand_in)) is not stand_in:
        with on_shapes_alone(), hooks.DisableTorchFunction():
            retyped = first.detach().as_strided((0,), (1,), 0).view(layout.dtype)
            stand_in.data = retyped.as_strided(*layout[:3])
    hooks._set_conj(stand_in, flags[0])
    hooks._set_neg(stand_in, flags[1])
    return stand_in


def contents(tensor: Any) -> Contents | None:
    """Return what a stand-in holds now, or None for any other tensor."""
    has_storage = tensor.layout == torch.strided and hooks._has_storage(tensor)
    return getattr(tensor.untyped_storage(), _KEY, None) if has_storage else None


def is_freed(tensor: Any) -> bool:
    """Say whether a tensor has given up its memory, as FSDP's gathered weights do between uses."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    has_storage = is_plain and not tensor.is_nested and hooks._has_storage(tensor)
    return bool(has_storage and tensor.numel() and not tensor.untyped_storage().nbytes())


def write(tensor: Any, contents: Contents) -> None:
    setattr(tensor.untyped_storage(), _KEY, contents)


def view(tensor: Any) -> View:
    """Return a stand-in's View, or one of a copy of a real tensor, which the cell may change."""
    if (held := contents(tensor)) is None:
        if tensor.is_meta:
            return View(Contents(), Layout.of(tensor))
        tensor = tensor.clone()
        held = Contents(tensor.untyped_storage())
    return View(held, Layout.of(tensor), tensor.is_conj(), tensor.is_neg())


def on_host(tensor: Any) -> Any:
    """Return a stand-in's values as a CPU tensor that must not be written to."""
    with hooks._disable_current_modes(), hooks.DisableTorchFunction():
        return tensor if contents(tensor) is None else view(tensor).on_host()


@contextlib.contextmanager
def on_shapes_alone() -> Iterator[None]:
    """Run operators as on `meta` tensors. A view's operator then works on a stand-in as it is."""
    with hooks._DisableTorchDispatch(), hooks._PreserveDispatchKeyGuard():
        hooks._set_meta_in_tls_dispatch_include(True)
        yield
