"""This module teaches stand-ins the few methods that reach for memory without an operator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins


@contextlib.contextmanager
def patched(on_numpy: Callable[[], None], on_read: Callable[[Any], None]) -> Iterator[None]:
    """`on_numpy` is called when NumPy is handed a tensor on a GPU, which would raise there.

    `on_read` gets each tensor whose values one of these methods gives out.
    """

    def numpy(original: Any, tensor: Any, *, force: bool = False) -> Any:
        on_read(tensor)
        if not stand_ins.contents(tensor) or (tensor.requires_grad and not force):
            return original(tensor.cpu() if stand_ins.contents(tensor) else tensor, force=force)
        if not (force or tensor.is_cpu):
            on_numpy()
        return original(_copy(tensor), force=force)

    def tolist(original: Any, tensor: Any) -> Any:
        on_read(tensor)
        return original(_copy(tensor) if stand_ins.contents(tensor) else tensor)

    def deepcopy(original: Any, tensor: Any, memo: dict[int, Any]) -> Any:
        if not (stand_ins.contents(tensor) and tensor.is_leaf):
            return original(tensor, memo)
        return memo.setdefault(
            id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad)
        )

    def text(original: Any, tensor: Any, *, tensor_contents: str | None = None) -> str:
        on_read(tensor)
        if tensor_contents is None and (held := stand_ins.contents(tensor)):
            with hooks._disable_current_modes():
                indent = len("tensor(")
                has_values = held.exist
                tensor_contents = hooks._tensor_str(_copy(tensor), indent) if has_values else "..."
        return str(original(tensor, tensor_contents=tensor_contents))

    def from_buffer(original: Any, *args: Any, **kwargs: Any) -> Any:
        with hooks._disable_current_modes():  # it drops the bytes if a mode looks fake
            return original(*args, **kwargs)

    wrappers = {"Tensor.numpy": numpy, "Tensor.tolist": tolist, "Tensor.__deepcopy__": deepcopy}
    with hooks.METHODS.wrapping(
        wrappers | {"_str": text, "UntypedStorage.from_buffer": from_buffer}
    ):
        yield


def _copy(tensor: Any) -> Any:
    with hooks._disable_current_modes(), torch.no_grad():
        return stand_ins.on_host(tensor).clone()
