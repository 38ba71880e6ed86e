"""This module makes real tensors of the stand-ins that outlive a trace.

The notebook's own objects are put back, but a library's cache or a traceback may keep a stand-in.
Most that are left are garbage, so none is computed until something uses it.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import runtime, stand_ins
from kernelext.backends.torch.on_target.values import NoValues

_KIND = "kernelext_class"
_NO_VALUES = "This tensor was made while a cell was traced on `meta` tensors, so it has no values."


class _Leftover(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in hooks.tree_leaves((args, kwargs)):
            if type(tensor) is cls:
                _make_real(tensor)
        return func(*args, **(kwargs or {}))


def _make_real(tensor: Any) -> None:
    with hooks.DisableTorchFunction(), torch.no_grad():
        try:
            values = stand_ins.on_host(tensor).clone()
        except NoValues:
            raise RuntimeError(_NO_VALUES) from None
        if not (tensor.is_leaf or tensor._is_view()):
            tensor.detach_()  # its history is on a device that is gone
        tensor.data = values.to(tensor.device if runtime.is_attached(tensor.device.type) else "cpu")
    tensor.__class__ = vars(tensor).pop(_KIND)


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """Mark each stand-in that is made in this block and is still there when it ends."""
    made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    stand_ins.registers.append(made)
    try:
        yield
    finally:
        stand_ins.registers.pop()
        for tensor in list(made.values()):
            vars(tensor)[_KIND], tensor.__class__ = type(tensor), _Leftover
