"""This module picks the operators that an absent target would, where C++ asks the real device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import attention
from kernelext.targets.table import Target

_COMPOSITE = hooks.DispatchKey.CompositeImplicitAutograd
_chosen: dict[Any, Callable[..., Any]] = {}  # by composite operator, while `of` is in force


@contextlib.contextmanager
def of(target: Target) -> Iterator[None]:
    """Have these composite operators decompose as on the target, in eager and in the compilers."""
    rules = {torch.ops.aten.scaled_dot_product_attention.default: attention.attend}
    thread = threading.get_ident()

    def choose(op: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and args[0].device.type == target.device_type:
            return rules[op](target, *args, **kwargs)
        return op._op_dk(_COMPOSITE, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        library = stack.enter_context(hooks._scoped_library("aten", "IMPL"))
        for op in rules:
            kernel = functools.partial(choose, op)
            library.impl(op, kernel, f"Autograd{target.device_type.upper()}")
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: kernel}))
            stack.enter_context(mock.patch.dict(_chosen, {op: kernel}))
            op._dispatch_cache.clear()
        yield


def composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that is made of others, as eager PyTorch would on the target."""
    return _chosen.get(op, functools.partial(op._op_dk, _COMPOSITE))(*args, **kwargs)


def is_own(op: Any, kind: str) -> bool:
    """Say whether that kind of device runs this composite operator as one kernel."""
    return False
