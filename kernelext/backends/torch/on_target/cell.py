"""This module runs a cell as on its target, and notes what the cell learns about that device."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch.graphs import frames_of
from kernelext.backends.torch.on_target import (
    autocast,
    dynamo,
    held,
    leftovers,
    methods,
    runtime,
    stand_ins,
)
from kernelext.backends.torch.on_target.dispatch import Dispatch
from kernelext.backends.torch.on_target.target import as_target, device
from kernelext.backends.torch.on_target.values import NoValues
from kernelext.backends.torch.sharding.alone import is_made_up
from kernelext.backends.torch.sharding.cell import has_ranks, may_lead_to_hooks, sharded
from kernelext.backends.torch.sharding.fsdp import offloaded
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.cell.sources import Frame
from kernelext.targets.table import Target

_NO_DRIVER = re.compile(
    r"NVIDIA driver|CUDA driver|CUDA error|CUDA GPUs are|not compiled with CUDA|dummy base class"
    r"|without ATen_(cuda|mps)|from the '(CUDA|MPS)' backend|(cuda|mps) (support|backend)",
    re.IGNORECASE,
)
_MIXED = (
    "This mixes a tensor on the CPU with one on the GPU, so a real run would raise. Move it with "
    "`.to(device)`. The trace goes on as if you had."
)
_NUMPY = (
    "NumPy can't read a tensor on the GPU. Call `.cpu()` first. The trace goes on as if you had."
)
_MADE_UP = (
    "This value depends on the other ranks, and isn't the real one. An inspection never talks to "
    "them, and takes each to hold the same data as this one."
)
_HISTORY = "`{}` comes from an earlier cell, whose backward pass isn't shown. Compute it here."
_TURNED_OFF = (
    "`{}` is off, as torch turns it off where there is no GPU. It is shown turned on. "
    "If you turned it off yourself, create it in this cell."
)

Note = Callable[..., None]  # it gets a finding's kind and message, and frames if not the present


@dataclass
class OnTarget:
    """This holds how one run of a cell is placed. `note` makes a finding of what it notices."""

    target: Target
    note: Note
    asked: Callable[..., None]  # it gets a scope, and what the cell did if not ask a question
    has_moved: bool = False
    _has_read: bool = False
    mode: Dispatch = field(init=False)
    is_plain: bool = field(init=False)  # whether the cell is on the CPU and names no other device

    @contextlib.contextmanager
    def running(self, snapshot: Snapshot, at_once: bool = False) -> Iterator[None]:
        """Move what the cell reaches. Its operators are seen only inside `mode.active()`."""
        reach, target, there = snapshot.reach, self.target, device(self.target)
        places = {tensor.device.type for tensor in reach.values("torch")}
        self._for_gpu = held.names_a_gpu(reach)
        self._names_meta = "meta" in reach.strings
        has_gpu = any([runtime.is_attached(kind) for kind in runtime.GPUS])  # noqa: C419 - ask both
        # A GPU that holds the cell's tensors already runs it. Any other is only stood in for.
        # Those of a sharded model are never lent, since FSDP resizes them and DDP has hooked them.
        is_sharded = bool(sharded(reach)) or (not at_once and may_lead_to_hooks(reach))
        is_real = not target.card or (there.type in places and not ("meta" in places or is_sharded))
        self.mode = Dispatch(there, is_real, at_once, self._on_mixed)
        self.mode.takes_meta, self.mode.has_meta = True, "meta" in places
        self.mode.on_read = self._on_read
        self.mode.takes_users = bool(target.card) and not self._for_gpu
        self.is_plain = not (target.card or self._for_gpu or has_gpu)
        moves = not (self.is_plain and places <= {"cpu"}) or is_sharded
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(leftovers.collected())
            if moves or self._names_meta or has_ranks():
                on_numpy = functools.partial(self._refused, _NUMPY)
                stack.enter_context(methods.patched(on_numpy, self._on_read))
            if not self.is_plain:
                stack.enter_context(as_target(target, self.asked, self.refuse))
                stack.enter_context(autocast.applied_to(there.type, self._scalers(reach)))
                self._turn_on_autocast(reach)
            if moves:
                held.rename_devices(reach, there)
                copies = is_real and bool(target.card)
                history = lambda label: self.note("incomplete", _HISTORY.format(label))  # noqa: E731
                snapshot.leave_out(held.move(reach, there, copies, history, offloaded(reach)))
                self.has_moved = True
            yield

    def under_dynamo(self) -> contextlib.AbstractContextManager[None]:
        if self.is_plain and not (self.has_moved or self._names_meta):
            return contextlib.nullcontext()
        return dynamo.placing(self.mode, lambda node: self._on_mixed(frames_of(node)))

    def obstacle(self, error: Exception) -> str | None:
        """Say why the trace ends if this error comes from a lack of values or of the device."""
        if isinstance(error, NoValues):
            return str(error)
        if self.has_moved and stand_ins.NO_MEMORY in str(error):
            return "this reads a tensor's memory on the device, as a compiled extension does"
        if not self.is_plain and not self.mode.is_real and _NO_DRIVER.search(str(error)):
            return "this needs the real device"
        return None

    def _on_read(self, tensor: Any) -> None:
        """Note the first time that Python gets a value which depends on other ranks."""
        held = is_made_up(tensor) and stand_ins.contents(tensor)
        if not self._has_read and (held is None or (held and held.exist)):
            self._has_read = True
            self.note("approximate", _MADE_UP)

    def _on_mixed(self, frames: list[Frame] | None = None) -> None:
        self._refused(_MIXED, frames)

    def _refused(self, message: str, frames: list[Frame] | None = None) -> None:
        # Code that names no GPU was written for one device, so all its tensors count as moved.
        if self._for_gpu and self.target.card:
            self.refuse(message, frames, "kind")

    def refuse(self, message: str, frames: list[Frame] | None = None, scope: str = "card") -> None:
        """Note that the device would raise here. `scope` says which other devices would too."""
        self.note("unsupported", message, frames)
        self.asked(scope, "it did what that device refuses")

    def _turn_on_autocast(self, reach: Reach) -> None:
        for label, context in self._turned_off(reach, torch.autocast):
            # As a decorator, with the default dtype, it is nearly always meant to be off.
            if label != "autocast_instance" or context.fast_dtype != torch.float16:
                context._enabled, context.device = True, self.target.device_type
                self.note("approximate", _TURNED_OFF.format(label), [])

    def _scalers(self, reach: Reach) -> Callable[[], None]:
        """Return a function that turns them on. People turn one off unless they use float16."""
        scalers = self._turned_off(reach, torch.amp.GradScaler)

        def turn_on() -> None:
            while scalers:
                label, scaler = scalers.pop()
                held.turn_on(scaler)
                self.note("approximate", _TURNED_OFF.format(label), [])

        if any(c.fast_dtype == torch.float16 for _, c in self._turned_off(reach, torch.autocast)):
            turn_on()
        return turn_on

    def _turned_off(self, reach: Reach, kind: type) -> list[tuple[str, Any]]:
        could_not_be_on = self.target.card and not runtime.is_attached("cuda")
        return list(held.turned_off(reach, kind)) if could_not_be_on else []
