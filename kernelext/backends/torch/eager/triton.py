"""This module takes over each launch of a hand-written Triton kernel while a cell is traced."""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins

Launch = Callable[[Any, Any, Any, dict[str, Any]], Any]  # it gets a kernel, its grid and arguments

_watched = threading.local()


def is_watched() -> bool:
    return getattr(_watched, "launch", None) is not None


@contextlib.contextmanager
def watching(launch: Launch) -> Iterator[None]:
    """Have `launch` carry out each `kernel[grid](...)` of this thread."""

    def wrapped(run: Any) -> Any:
        def taken_over(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if not is_watched() or warmup:
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            with _handled_by(None):  # a real launch goes through the same methods
                return launch(kernel, grid, args, kwargs)

        return uncompiled(taken_over)

    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            from triton.tools.tensor_descriptor import TensorDescriptor

            for kind in (triton.runtime.JITFunction, triton.runtime.Autotuner):
                stack.enter_context(mock.patch.object(kind, "run", wrapped(kind.run)))
            validate = _on_shapes(TensorDescriptor.__post_init__)
            stack.enter_context(mock.patch.object(TensorDescriptor, "__post_init__", validate))
        stack.enter_context(_handled_by(launch))
        yield


def uncompiled(function: Any) -> Any:
    """Keep Dynamo out of a function, without importing Dynamo if nothing else has."""

    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_compiling = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if is_compiling else function)(*args, **kwargs)

    return call


@contextlib.contextmanager
def _handled_by(launch: Launch | None) -> Iterator[None]:
    before, _watched.launch = getattr(_watched, "launch", None), launch
    try:
        yield
    finally:
        _watched.launch = before


def _on_shapes(validate: Any) -> Any:
    """A descriptor checks its tensor's address, which a stand-in lacks. A meta tensor has one."""

    def validated(descriptor: Any) -> None:
        base = descriptor.base
        if type(base) in (torch.Tensor, torch.nn.Parameter) and stand_ins.contents(base):
            descriptor = copy.copy(descriptor)
            with hooks._disable_current_modes():
                flat = torch.empty(base.storage_offset() + 1, dtype=base.dtype, device="meta")
                descriptor.base = flat[-1:]
        validate(descriptor)

    return validated
