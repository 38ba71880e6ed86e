"""This module decides where the tensors go that a cell makes while it really runs on a device.

Layers that the cell builds go to the device. So do a loader's batches, and the tensors that the
user's code makes with no device. What a library makes stays where it asks, as Adam's `step` does.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks, makers
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.support.users_code import is_users

_factories = hooks._device_constructors


class NewTensors:
    def __init__(self, program: Program, reach: Reach, device: Any) -> None:
        self._device = device
        default = torch.get_default_device()
        # A mode slows every operation, and turns off the fused path of torch's Transformer layers.
        self.needs_mode = device != default and (
            default.type != "cpu" or makers.may_make(program, reach)
        )
        self._mode = _Mode(device)

    @property
    def has_placed(self) -> bool:
        """Say whether the mode has given a device to any tensor, outside compiled code."""
        return self._mode.has_placed

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        return self._mode if self.needs_mode else contextlib.nullcontext()

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Make the device current and send it a loader's batches, which slows no operation."""
        device, thread = self._device, threading.get_ident()

        def moved(value: Any) -> Any:
            return value.to(device) if callable(getattr(type(value), "to", None)) else value

        def next_batch(original: Any, loader: Any) -> Any:
            batch = original(loader)
            return hooks.tree_map(moved, batch) if threading.get_ident() == thread else batch

        with contextlib.ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            if device.type != "cpu":
                stack.enter_context(hooks.RUNNING.wrapping({"next_batch": next_batch}))
            yield


class _Mode(hooks.DeviceContext):
    """This is `with torch.device(...)` for some calls only. One inside the cell replaces it."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.has_placed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _factories() and kwargs.get("device") is None:
            generator = kwargs.get("generator")
            fits = generator is None or generator.device.type == self.device.type
            if fits and _is_for_device(torch.compiler.is_dynamo_compiling()):
                kwargs = {**kwargs, "device": self.device}
                if not torch.compiler.is_dynamo_compiling():
                    self.has_placed = True
        return func(*args, **kwargs)


def _is_for_device(is_traced: bool) -> bool:
    """Say whether the tensor that is being made belongs on the device, by who is making it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    calls = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in frames]
    traced = hooks.TracingContext.extract_stack() if is_traced else ()
    calls = [*((frame.filename, frame.name) for frame in reversed(traced)), *calls]
    if any(file == torch.utils.data.dataloader.__file__ for file, _ in calls):
        return False  # a dataset's own code may run in a process that can't use the device
    if is_users(next(file for file, _ in calls if file != __file__)):
        return True
    if any(frame.name == "__init__" and "torch/nn/modules" in frame.filename for frame in traced):
        return True
    makings = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__")
    return any(issubclass(type(each), torch.nn.Module) for each in makings)


# Dynamo traces the mode as a part of the cell, and calls that function once for each factory call.
# Compiled as a function of its own, the mode would keep its first answer for every caller.
_is_for_device._dynamo_marked_constant = True  # type: ignore[attr-defined]
hooks.set_code_exec_strategy(
    _Mode.__torch_function__.__code__,
    hooks.Strategy(hooks.Action.SKIP, hooks.Action.SKIP),
)
