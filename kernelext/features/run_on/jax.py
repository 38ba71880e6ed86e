"""This module runs a JAX cell: it traces it, runs the program, and swaps tracers for results."""

import contextlib
import functools
import gc
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kernelext.backends.jax import jit_arguments, jit_options, refs, sharding, sparse, staging
from kernelext.backends.jax.devices import attached, name_of
from kernelext.backends.jax.executable import Cache, Executable
from kernelext.backends.jax.xla.placement import Placement, entered
from kernelext.backends.jax.xla.program import AbstractProgram, refuse_freezing
from kernelext.cell import function_caches
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.features.run_on import NOT_UNDONE
from kernelext.model import Run
from kernelext.support.errors import UsageError, at_line, first_line
from kernelext.support.interrupts import deferred_interrupts
from kernelext.targets import devices

_compiled = Cache(64)
_OURS = ("IPython", "ipykernel", "kernelext")


def run(program: Program, asked: str | None, eager: bool) -> tuple[Any, Run]:
    devices.resolve(asked, "jax")
    reach = Reach.of(program)
    snapshot, values = Snapshot(reach), staging.living_arrays(reach)
    try:
        snapshot.save_values()
        if not eager:
            snapshot.threads.refuse_handing_over()
        return (_eagerly if eager else _jitted)(program, snapshot, asked)
    except BaseException as error:
        if eager and _any_donated(values):
            error.add_note(NOT_UNDONE)
        else:
            snapshot.restore()
        raise


def _any_donated(values: list[Any]) -> bool:
    """Undoing the cell would then put deleted arrays in place of their only successors."""
    return not all(map(staging.is_alive, values))


def _where(asked: str | None, placement: Placement | None) -> tuple[str, Any]:
    """Return the device's name, and the device to move to. A sharded cell stays on its mesh."""
    if not placement or placement.mesh.size == 1:
        name = devices.resolve(asked, "jax")
        here = not placement or placement.devices != (attached()[name].device,)
        return name, attached()[name].device if here else None
    if not placement.devices:
        raise UsageError("The cell's mesh is an AbstractMesh, with no devices to run on.")
    name = name_of(placement.devices)
    kind, count = name.partition(":")[0], len(placement.devices)
    if asked not in (None, kind):
        raise UsageError(
            f"The cell is sharded over {count} {kind} devices, and runs only there, not on "
            f"{asked}. Nothing was changed. Name no device, or `{kind}`."
        )
    return name, None


def _jitted(program: Program, snapshot: Snapshot, asked: str | None) -> tuple[Any, Run]:
    reach = snapshot.reach
    reach.replace(reach.caches)
    # This maps the id of each tracer or temporary cache to what must take its place in the end.
    final = {id(cache): reach.objects[key].value for key, cache in reach.caches.items()}
    result: list[Any] = []
    after = Reach()
    made: list[Any] = []

    def body(tracers: dict[int, Any]) -> list[Found]:
        nonlocal after
        final.update({id(t): reach.arrays["jax"][key].value for key, t in tracers.items()})
        is_ours = staging.tracer_test()
        with _refusing_values(program), staging.caught() as errors:
            result.append(program.execute())
            for error in staging.by_the_user(errors):
                raise error
        after = reach.afterwards(program, result)
        _refuse_stranded(after, is_ours)
        found = [f for f in after.arrays["jax"].values() if id(f.value) not in final]
        found = sorted((f for f in found if is_ours(f.value)), key=lambda f: f.label)
        made.extend(f.value for f in found)
        return [Found(f.label, f.value[...] if _is_ref(f.value) else f.value) for f in found]

    # A step may give its dictionaries back in another order, which is no reason to compile again.
    reach.arrays["jax"] = dict(sorted(reach.arrays["jax"].items(), key=lambda item: item[1].label))
    staged = staging.stage(reach, body)
    staging.refuse_abstract(staged.inputs, "`{}` is a ShapeDtypeStruct, with no values to run on.")
    refuse_freezing(staged.jaxpr, [found.label for found in staged.inputs])
    name, device = _where(asked, placement := staged.placement)
    values = [*staged.consts, *(found.value for found in staged.inputs)]
    arguments, take_back = _lent(values, device, snapshot)
    with entered(placement), _refusing_two_places():
        jaxpr = sharding.with_puts_honoured(staged.jaxpr) if placement else staged.jaxpr
        # The constants are arguments, so that new values for them need no compiling.
        abstract = AbstractProgram(jaxpr, [], options=jit_options.merged(staged.options))
        executable = Executable(abstract, arguments, device, cache=_compiled)
    jax.block_until_ready([a for a in arguments if not _is_ref(a)])
    start = time.perf_counter()
    outputs = jax.block_until_ready(executable(*arguments))
    jax.effects_barrier()
    run_seconds = time.perf_counter() - start
    with deferred_interrupts():
        take_back()
        for tracer, output in zip(made, outputs, strict=True):
            final[id(tracer)] = jax.new_ref(output) if _is_ref(tracer) else output
        after.replace(final)
        unkept = function_caches.update(reach.objects, reach.caches)
    seconds = executable.compile_seconds, run_seconds
    findings = (*staging.findings(), *jit_arguments.of_options(staged, program), *unkept)
    return result[0], Run("jax", name, "jax.jit", *seconds, findings)


def _eagerly(program: Program, snapshot: Snapshot, asked: str | None) -> tuple[Any, Run]:
    reach = snapshot.reach
    values = staging.living_arrays(reach)
    meshes = [each.mesh for each in map(sharding.of_array, values) if each and each.mesh.size > 1]
    mesh = next(iter(meshes), sharding.context())
    name, device = _where(asked, Placement(mesh, None, ()) if mesh is not None else None)
    copies, take_back = _lent(values, device, snapshot)
    reach.before_put = None  # these are real arrays, which another thread can use too
    reach.replace({id(value): copy for value, copy in zip(values, copies, strict=True)})

    def give_back(after: Reach) -> None:
        after.replace({id(copy): value for value, copy in zip(values, copies, strict=True)})
        take_back()

    start = time.perf_counter()
    try:
        with jax.default_device(device):
            result = [program.execute()]
        after = reach.afterwards(program, result)
        jax.block_until_ready([a for a in staging.living_arrays(after) if isinstance(a, jax.Array)])
    except BaseException:
        with deferred_interrupts():
            if _any_donated(values):
                give_back(reach.afterwards(program, []))
        raise
    run_seconds = time.perf_counter() - start
    with deferred_interrupts():
        give_back(after)
    return result[0], Run("jax", name, "eager", 0.0, run_seconds)


def _is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


def _lent(
    values: list[Any], device: Any, snapshot: Snapshot
) -> tuple[list[Any], Callable[[], None]]:
    """Return the values on the device, and a function that takes the Refs back to their own.

    A Ref itself is moved, because a jitted function would go on writing to a copy afterwards.
    """
    saved = [(ref, ref[...]) for ref in values if _is_ref(ref)]
    snapshot.also_undo(functools.partial(refs.refill, *pair) for pair in saved)
    away = [(ref, old) for ref, old in saved if device and old.devices() != {device}]
    for ref, old in away:
        refs.refill(ref, jax.device_put(old, device))

    def take_back() -> None:
        for ref, old in away:
            refs.refill(ref, jax.device_put(ref[...], old.sharding))

    if device is not None:
        arrays = iter(jax.device_put([value for value in values if not _is_ref(value)], device))
        values = [value if _is_ref(value) else next(arrays) for value in values]
    return values, take_back


@contextlib.contextmanager
def _refusing_two_places() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "incompatible devices" not in first_line(error):
            raise
        raise UsageError(
            "The cell uses arrays or meshes on different devices, and jax.jit needs one set in one "
            "order. Nothing was changed. Use --eager, or `jax.device_put` in an earlier cell."
        ) from None


@contextlib.contextmanager
def _refusing_values(program: Program) -> Iterator[None]:
    try:
        with staging.refusing_text():
            yield
    except (*staging.NEEDS_VALUE, staging.NeedsText) as error:
        if isinstance(error, Exception) and (advice := sparse.missing_nse(error)):
            raise at_line(program.line_of(error), f"{advice} Or use --eager.") from None
        branches = isinstance(error, jax.errors.TracerBoolConversionError)
        fix = "jnp.where or lax.cond" if branches else "move this to the next cell"
        raise at_line(
            program.line_of(error),
            f"this needs an array's value, which jax.jit doesn't have until the whole cell has "
            f"run. Nothing was changed. Use --eager, or {fix}.",
        ) from None


def _refuse_stranded(after: Reach, is_ours: Callable[[Any], bool]) -> None:
    """Raise if a tracer is in a generator or an extension's object, where it can't be swapped."""
    walked = after.objects.keys() | after.namespaces
    # Such as the shell, which has this very call's tracers among its frames.
    outside = [f for f in after.outside if not type(f.value).__module__.startswith(_OURS)]
    for label, value in (*after.opaque, *outside):
        level = [value]
        for _ in range(4):
            level = [
                item
                for item in {id(each): each for each in gc.get_referents(*level)}.values()
                if id(item) not in walked or type(item) in (tuple, frozenset)
                if not issubclass(type(item), type | types.ModuleType | types.FunctionType)
            ]
            if any(map(is_ours, level)):
                raise UsageError(
                    f"`{label}` ({type(value).__name__}) holds an array in a place that can't be "
                    "filled in after compiling. Nothing was changed. Use --eager, or a list."
                )
