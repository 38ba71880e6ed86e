"""This module runs a PyTorch cell on a device, and undoes it only if it fails before it starts."""

import builtins
import contextlib
import time
import types
from collections.abc import Hashable
from typing import Any

import torch

from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch import dynamo
from kernelext.backends.torch.executable import CompileFailed, Executable
from kernelext.backends.torch.new_tensors import NewTensors
from kernelext.backends.torch.placement import Placement
from kernelext.backends.torch.state import global_hook_tables
from kernelext.cell import function_caches
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.cell.sources import Sources
from kernelext.model import Finding, Run
from kernelext.support.caches import Recent
from kernelext.support.errors import Unavailable, UsageError
from kernelext.support.interrupts import deferred_interrupts

# Dynamo keeps what it compiled on the code object, so an unchanged cell must get the same one.
_executables: Recent[Executable] = Recent(64)


def run(program: Program, name: str, eager: bool) -> tuple[Any, Run]:
    device = torch_devices.device(name)
    compiling = not eager and device.type != "lazy"  # Dynamo captures nothing on that device
    function = program.for_running()
    callee = getattr(program.callee, "__code__", id(type(program.callee)))
    # Dynamo has no guard on the hooks that every module calls.
    hooked = tuple(map(tuple, global_hook_tables()))
    key = id(program.namespace), program.filename, function.__code__, callee, hooked
    executable = _kept(key, program, function) if compiling else None
    function = executable.function if executable else function
    reach = Reach.of(program)
    placement, new_tensors = Placement(reach, device), NewTensors(program, reach, device)
    snapshot = Snapshot(reach)
    unkept: list[Finding] = []
    undoable = False  # whether the cell is expected to fail, and none of it had run by then

    def foresee_failure() -> None:
        nonlocal undoable
        if not watch.has_run:
            snapshot.save_values()
            undoable = True

    @deferred_interrupts()
    def finish(undo: bool) -> None:
        if undo:
            snapshot.restore()
        elif placement:
            try:
                changes = placement.changes()
            except (UsageError, RuntimeError):  # the latter if the device has failed
                snapshot.restore()
                raise
            after = reach.afterwards(program, result)
            placement.give_back(changes, after)
            after.replace(
                {id(copy): reach.objects[key].value for key, copy in reach.caches.items()}
            )
            unkept.extend(function_caches.update(reach.objects, reach.caches))

    watch = dynamo.Watch(function.__code__, on_failure=foresee_failure)
    suspects = {name for name in program.reads if not program.defines(name)} - vars(builtins).keys()
    if suspects:
        snapshot.save_values()
    result: list[Any] = []
    try:
        placement.lend()
        reach.replace(reach.caches if placement else {})  # the copies hold the moved tensors
        with contextlib.ExitStack() as stack:
            stack.enter_context(new_tensors.on_device())
            stack.enter_context(new_tensors.mode())
            if executable:
                stack.enter_context(executable.active(watch, Sources(program)))
            arguments = program.arguments(function) if executable else []
            torch_devices.synchronize(device)
            start = time.perf_counter()
            result.append(executable(*arguments) if executable else program.execute())
            torch_devices.synchronize(device)
            seconds = time.perf_counter() - start
    except CompileFailed as error:
        finish(undo=False)
        raise Unavailable(f"{error} With --eager it runs uncompiled.") from error.__cause__
    except BaseException as error:
        # Otherwise what ran stays, as in a plain cell: it may be an hour of training.
        foreseen = isinstance(error, NameError) and error.name in suspects
        finish(undo=foreseen or (undoable and isinstance(error, Exception)))
        raise
    finish(undo=False)
    if watch.abandoned:  # that code would stay eager for good, whatever the next inputs are
        _executables.forget(key)
    if executable:
        compile_seconds, findings = executable.compile_seconds, (*executable.findings, *unkept)
        seconds -= compile_seconds
        return result[0], Run("torch", name, "torch.compile", compile_seconds, seconds, findings)
    if device.type == "lazy":
        backend = "lazy tensors' own TorchScript back end, which compiles as it runs"
        findings = (*_stale_statistics(reach), *unkept)
        return result[0], Run("torch", name, backend, 0.0, seconds, findings)
    return result[0], Run("torch", name, "eager", 0.0, seconds, tuple(unkept))


def _stale_statistics(reach: Reach) -> tuple[Finding, ...]:
    for label, module in reach.objects.values():
        is_module = isinstance(module, torch.nn.Module)
        if is_module and module.training and module._buffers.get("running_mean") is not None:
            message = f"torch's lazy device doesn't update the running statistics of `{label}`."
            return (Finding("approximate", None, message),)
    return ()


def _kept(key: Hashable, program: Program, function: types.FunctionType) -> Executable:
    kept = _executables.get(key, lambda: Executable(function))
    # After %reset, code that Dynamo compiled would call names that are gone.
    if kept.installed and program.namespace.keys().isdisjoint(kept.installed):
        _executables.forget(key)
        return _kept(key, program, function)
    return kept
