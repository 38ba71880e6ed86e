"""Runs a PyTorch cell on a device, through torch.compile."""

import builtins
import contextlib
import time
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch import dynamo
from kernelext.backends.torch.placement import Placement
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.cell.sources import Sources
from kernelext.model import Finding, Run
from kernelext.support import progress
from kernelext.support.caches import Recent
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.support.interrupts import deferred_interrupts


@dataclass
class _Kept:
    key: Hashable
    function: types.FunctionType
    compiled: Callable[..., Any] | None = None
    installed: list[str] = field(default_factory=list)  # the names that Dynamo has made for it
    findings: tuple[Finding, ...] = ()  # which still hold when it runs again


# Dynamo keeps what it compiled on the code object, so an unchanged cell must get the same one.
_codes: Recent[_Kept] = Recent(64)


class _Stopwatch:
    """The time spent compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self, *_: Any) -> None:
        progress.step("Compiling with torch.compile")
        self._started = time.perf_counter()

    def stop(self, *_: Any) -> None:
        self.seconds += time.perf_counter() - self._started
        progress.step("Running")


def run(program: Program, name: str, eager: bool) -> tuple[Any, Run]:
    device = torch_devices.device(name)
    compiling = not eager and device.type != "lazy"  # Dynamo captures nothing on that device
    kept = _kept(program)
    function = kept.function
    reach = Reach.of(program)
    placement = Placement(reach, device)
    snapshot = Snapshot(reach)
    stopwatch = _Stopwatch()
    undoable = False  # whether the cell is expected to fail, and none of it had run by then

    def foresee_failure() -> None:
        nonlocal undoable
        if not watch.has_run:
            snapshot.save_values()
            undoable = True

    watch = dynamo.Watch(function.__code__, on_failure=foresee_failure, installed=kept.installed)
    suspects = [
        name for name in program.reads if not program.defines(name) and not hasattr(builtins, name)
    ]
    if suspects:
        snapshot.save_values()
    result: list[Any] = []
    try:
        placement.lend()
        with contextlib.ExitStack() as stack:
            if device != torch.get_default_device():
                stack.enter_context(device)  # for the tensors that the cell creates
            call = _compiled(kept, watch, stopwatch, stack) if compiling else program.execute
            arguments = program.arguments(function) if compiling else []
            torch_devices.synchronize(device)
            start = time.perf_counter()
            result.append(call(*arguments))
            torch_devices.synchronize(device)
            seconds = time.perf_counter() - start
    except torch._dynamo.exc.ShortenTraceback as error:
        _finish(program, reach, placement, snapshot, result, undo=False)
        cause = first_line(getattr(error, "inner_exception", error))
        raise Unavailable(
            f"torch.compile failed. {cause} With --eager it runs uncompiled."
        ) from error
    except BaseException as error:
        watch.correct(error)
        # Otherwise what ran stays, as in a plain cell: it may be an hour of training.
        foreseen = isinstance(error, NameError) and error.name in suspects
        undo = foreseen or (undoable and isinstance(error, Exception))
        _finish(program, reach, placement, snapshot, result, undo)
        raise
    _finish(program, reach, placement, snapshot, result, undo=False)
    backend = "torch.compile" if compiling else "eager"
    if compiling and (stopwatch.seconds or watch.events):
        kept.findings = tuple(watch.findings(Sources(program)))
    if watch.abandoned:  # that code would stay eager for good, whatever the next inputs are
        _codes.forget(kept.key)
    findings = kept.findings if compiling else ()
    if device.type == "lazy":
        backend = "lazy tensors' own TorchScript back end, which compiles as it runs"
        findings += _stale_statistics(reach)
    return result[0], Run(
        "torch", name, backend, stopwatch.seconds, seconds - stopwatch.seconds, findings
    )


def _stale_statistics(reach: Reach) -> tuple[Finding, ...]:
    for label, module in reach.objects.values():
        is_module = isinstance(module, torch.nn.Module)
        if is_module and module.training and module._buffers.get("running_mean") is not None:
            message = f"torch's lazy device doesn't update the running statistics of `{label}`."
            return (Finding("approximate", None, message),)
    return ()


def _kept(program: Program) -> _Kept:
    function = program.for_running()
    callee = getattr(program.callee, "__code__", id(type(program.callee)))
    key: Hashable = (id(program.namespace), program.filename, function.__code__, callee)
    fresh = _Kept(key, function)
    kept = _codes.get(key, lambda: fresh)
    # After %reset, code that Dynamo compiled would call names that are gone.
    if kept.installed and program.namespace.keys().isdisjoint(kept.installed):
        _codes.forget(key)
        kept = _codes.get(key, lambda: fresh)
    return kept


def _compiled(
    kept: _Kept,
    watch: dynamo.Watch,
    stopwatch: _Stopwatch,
    stack: contextlib.ExitStack,
) -> Callable[..., Any]:
    stack.enter_context(dynamo.watching(watch))
    stack.enter_context(dynamo.timing_compilation(stopwatch.start, stopwatch.stop))
    # Traced, NumPy code would run as torch operations and give other types and random numbers.
    stack.enter_context(torch._dynamo.config.patch(trace_numpy=False))
    # So that a seed gives the numbers that the plain cell gets.
    stack.enter_context(torch._inductor.config.patch(fallback_random=True))
    if kept.compiled is None or torch._dynamo.config.disable:  # which that refuses
        kept.compiled = dynamo.compiled(kept.function)
    return kept.compiled


def _finish(
    program: Program,
    reach: Reach,
    placement: Placement,
    snapshot: Snapshot,
    result: list[Any],
    undo: bool,
) -> None:
    with deferred_interrupts():
        if undo:
            snapshot.restore()
        elif placement:
            try:
                changes = placement.changes()
            except (UsageError, RuntimeError):  # the latter if the device has failed
                snapshot.restore()
                raise
            placement.give_back(changes, reach.afterwards(program, result))
