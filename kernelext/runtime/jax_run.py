"""Runs a JAX cell on a device: trace it, run the program, and put arrays where tracers landed."""

import contextlib
import gc
import sys
import time
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.extend import core

from kernelext.cell import files
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.snapshot import Snapshot, deferred_interrupts, fresh_caches
from kernelext.errors import UsageError, at_line
from kernelext.frontends.jax import sparse
from kernelext.frontends.jax.staging import NEEDS_VALUE, is_alive, stage
from kernelext.model import Run
from kernelext.runtime.jax_compile import compiled
from kernelext.runtime.jax_devices import attached


class _NeedsText(BaseException):
    """The cell printed an array, which has no value yet. `display` would catch an Exception."""


def run(program: Program, name: str, eager: bool) -> tuple[Any, Run]:
    device = attached()[name].device
    reach = Reach.of(program)
    snapshot = Snapshot(reach)
    try:
        snapshot.save_values()
        value, compile_seconds, run_seconds = (_eagerly if eager else _jitted)(
            program, reach, device
        )
    except BaseException:
        snapshot.restore()
        raise
    return value, Run("jax", name, "eager" if eager else "jax.jit", compile_seconds, run_seconds)


def _jitted(program: Program, reach: Reach, device: Any) -> tuple[Any, float, float]:
    function = program.for_running()
    caches = fresh_caches(reach)
    reach.replace(caches)
    # By the id of what stood in for it, what must stand there in the end.
    final = {id(cache): reach.objects[key].value for key, cache in caches.items()}
    result: list[Any] = []
    after = Reach()
    made: list[Any] = []

    def body(tracers: dict[int, Any]) -> list[Found]:
        nonlocal after
        final.update({id(t): reach.arrays["jax"][key].value for key, t in tracers.items()})
        trace = core.find_top_trace(())
        with _refusing_values(program, trace):
            result.append(function(*program.arguments(function)))
        after = reach.afterwards(program, result)
        _refuse_stranded(after, trace)
        found = [f for f in after.arrays["jax"].values() if id(f.value) not in final]
        found = [f for f in found if _belongs_to(f.value, trace)]
        made.extend(f.value for f in found)
        return [Found(f.label, f.value[...] if _is_ref(f.value) else f.value) for f in found]

    staged = stage(reach, body)
    _refuse_unmovable(staged.inputs)
    values = [*staged.consts, *(found.value for found in staged.inputs)]
    arguments = [_moved(value, device) for value in values]
    executable, compile_seconds = compiled(staged.jaxpr, device, arguments)
    jax.block_until_ready([a for a in arguments if not _is_ref(a)])
    start = time.perf_counter()
    outputs = jax.block_until_ready(executable(*arguments))
    jax.effects_barrier()
    run_seconds = time.perf_counter() - start
    with deferred_interrupts():
        _write_back(values, arguments)
        for tracer, output in zip(made, outputs, strict=True):
            final[id(tracer)] = jax.new_ref(output) if _is_ref(tracer) else output
        after.replace(final)
    return result[0], compile_seconds, run_seconds


def _eagerly(program: Program, reach: Reach, device: Any) -> tuple[Any, float, float]:
    function = program.for_running()
    values = [found.value for found in reach.arrays["jax"].values() if is_alive(found.value)]
    values = [value for value in values if not isinstance(value, jax.ShapeDtypeStruct)]
    copies = [_moved(value, device) for value in values]
    reach.replace({id(value): copy for value, copy in zip(values, copies, strict=True)})
    start = time.perf_counter()
    with jax.default_device(device):
        result = [function(*program.arguments(function))]
    after = reach.afterwards(program, result)
    arrays = [found.value for found in after.arrays["jax"].values()]
    jax.block_until_ready([a for a in arrays if isinstance(a, jax.Array) and is_alive(a)])
    run_seconds = time.perf_counter() - start
    with deferred_interrupts():
        _write_back(values, copies)
        after.replace({id(copy): value for value, copy in zip(values, copies, strict=True)})
    return result[0], 0.0, run_seconds


def _is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


def _belongs_to(value: Any, trace: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def _moved(value: Any, device: Any) -> Any:
    if not _is_ref(value):
        return jax.device_put(value, device)
    here = value[...]
    return value if here.devices() == {device} else jax.new_ref(jax.device_put(here, device))


def _write_back(values: list[Any], copies: list[Any]) -> None:
    for value, copy in zip(values, copies, strict=True):
        if _is_ref(value) and copy is not value:
            value[...] = jax.device_put(copy[...], value[...].sharding)


def _refuse_unmovable(inputs: list[Found]) -> None:
    for label, value in inputs:
        if isinstance(value, jax.ShapeDtypeStruct):
            raise UsageError(f"`{label}` is a ShapeDtypeStruct, with no values to run on.")
        if isinstance(value, jax.Array) and (count := len(value.devices())) > 1:
            raise UsageError(f"`{label}` is sharded over {count} devices, and this runs on one.")


@contextlib.contextmanager
def _refusing_values(program: Program, trace: Any) -> Iterator[None]:
    """Under a trace, `print(y)` would show a tracer where the plain cell shows numbers."""

    def guarded(method: Any) -> Any:
        def guard(tracer: Any, *args: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            if tracer._trace is trace and (files.is_users(caller) or "/IPython/" in caller):
                raise _NeedsText
            return method(tracer, *args)

        return guard

    kind = jax.interpreters.partial_eval.DynamicJaxprTracer
    methods = {name: guarded(getattr(kind, name)) for name in ("__str__", "__repr__", "__format__")}
    try:
        with mock.patch.multiple(kind, **methods):
            yield
    except (*NEEDS_VALUE, _NeedsText) as error:
        if isinstance(error, Exception) and (advice := sparse.missing_nse(error)):
            raise at_line(program.line_of(error), f"{advice} Or use --eager.") from None
        branches = isinstance(error, jax.errors.TracerBoolConversionError)
        fix = "jnp.where or lax.cond" if branches else "move this to the next cell"
        raise at_line(
            program.line_of(error),
            f"this needs an array's value, which jax.jit doesn't have until the whole cell has "
            f"run. Nothing was changed. Use --eager, or {fix}.",
        ) from None


def _refuse_stranded(after: Reach, trace: Any) -> None:
    """A tracer inside a generator or an extension's object can't be swapped for its array."""
    walked = after.objects.keys() | after.namespaces
    for label, value in after.opaque:
        level = [value]
        for _ in range(4):
            level = [
                item
                for item in gc.get_referents(*level)
                if id(item) not in walked or type(item) in (tuple, frozenset)
                if not issubclass(type(item), type | types.ModuleType | types.FunctionType)
            ]
            if any(issubclass(type(i), jax.core.Tracer) and i._trace is trace for i in level):
                raise UsageError(
                    f"`{label}` ({type(value).__name__}) holds an array in a place that can't be "
                    "filled in after compiling. Nothing was changed. Use --eager, or a list."
                )
