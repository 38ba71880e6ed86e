"""This module readies a JAX cell for timing, both as it is written and as one XLA executable."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kernelext.backends.jax import devices as jax_devices
from kernelext.backends.jax import staging, tracing, user_caches
from kernelext.backends.jax.capture import capture, unless_ref
from kernelext.backends.jax.executable import Executable
from kernelext.backends.jax.xla.dumps import symbol_of
from kernelext.backends.jax.xla.placement import entered
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.features.bench.jax import fairness, peaks, profiler
from kernelext.features.bench.subject import Subject, starting, target_of
from kernelext.model import Finding, Trace
from kernelext.model.bench import Peaks
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError
from kernelext.targets import devices, table


class Cell:
    def __init__(self, program: Program, request: Request, device: str | None) -> None:
        self.program, self._request = program, request
        self.findings: list[Finding] = []
        self._staged: staging.Staged | None = None
        progress.step("Tracing")
        try:
            self._staged, found = capture(program, request)
            self.findings += found
            self._seen, self._abstract = tracing.read(program, self._staged, found)
            if self._staged.outputs and not request.transforms:  # else both modes run one jaxpr
                self.findings += fairness.unused(self._staged, program)
                self.findings += fairness.numpy_calls(program)
        except staging.NEEDS_VALUE as error:
            if request.transforms:
                raise
            self._obstacle = f"line {program.line_of(error)} can't be traced. {error}"
        reached = list(Reach.of(program).arrays["jax"].values())
        inputs = self._staged.inputs if self._staged else reached
        staging.refuse_abstract(inputs, "Timing needs values, and `{}` is a ShapeDtypeStruct.")
        arrays = [v for _, v in inputs if isinstance(v, jax.Array) and staging.is_alive(v)]
        self._dtype = peaks.main_dtype(arrays)
        self._placement = self._staged.placement if self._staged else None
        used = set().union(*(array.devices() for array in arrays if len(array.devices()) > 1))
        used |= set(self._placement.devices if self._placement else ())
        if self._placement and not self._placement.devices:
            raise UsageError(
                "The cell's mesh is abstract, and has no devices to be timed on. Make one of real "
                "devices, or use %%kernels for an estimate."
            )
        if used and device:
            raise UsageError("A sharded cell is timed where its arrays are. Leave out -d.")
        self.device = jax_devices.name_of(used) if used else devices.resolve(device, "jax")
        self._device = next(iter(used), None) or jax_devices.attached()[self.device].device
        self._target = target_of(self.device)
        self._is_sharded = len(used) > 1
        self._move_to = None if used else self._device  # arrays on a mesh stay where they are

    @contextlib.contextmanager
    def subject(self, mode: str) -> Iterator[Subject]:
        reach = Reach.of(self.program)
        # Under a cache key of its own, no jitted function of the user's keeps one of our copies.
        may_be_jitted = any(callable(found.value) for found in reach.objects.values())
        with (
            untouched(reach, self.findings),
            user_caches.apart() if may_be_jitted else contextlib.nullcontext(),
            jax.default_device(self._move_to) if self._move_to else contextlib.nullcontext(),
        ):
            if mode == "compiled":
                with entered(self._placement):
                    yield self._compiled()
            elif self._staged and self._request.transforms:
                with entered(self._placement), _compile_clock() as clock:
                    yield self._of_inputs(self._staged.evaluate, self._inputs(), clock)
            else:
                with _compile_clock() as clock, self._as_written(clock) as subject:
                    yield subject

    def trace(self) -> Trace:
        return Trace(self._seen, self._recipe)

    def launch_order(self, trace: Trace) -> dict[str, list[int]]:
        return {symbol_of(kernel.name): [at] for at, kernel in enumerate(trace.kernels)}

    def peaks(self) -> Peaks | None:
        return None if self._is_sharded else peaks.of(self._device, self._dtype)

    @contextlib.contextmanager
    def _as_written(self, compiling: Callable[[], float]) -> Iterator[Subject]:
        program, returns = self.program, self._request.returns
        with starting(program, self.findings) as start:
            function = program.for_inspection(returns, start.reach.helpers_use, unless_ref)
            values = staging.living_arrays(start.reach)
            arguments: list[Any] = []
            lent: list[Any] = []

            def reset() -> None:
                start.restore()
                lent[:] = self._lent(values)
                start.reach.replace(dict(zip(map(id, values), lent, strict=True)))
                arguments[:] = program.arguments(function)

            reset()
            start.mark()
            subject: Subject = Subject(
                lambda: function(*arguments),
                lambda outputs: _wait(outputs, everything=subject.in_place),
                lambda: start.has_changed() or _are_used_up(lent),
                reset,
                asynchronous=True,
                compiling=compiling,
            )
            yield subject

    def _compiled(self) -> Subject:
        if self._staged is None:
            raise Unavailable(self._obstacle)
        arguments, target = self._inputs(), table.resolve(self._target, "jax")
        executable = Executable(self._abstract, arguments, self._move_to, target)
        self._recipe = executable.recipe()
        subject = self._of_inputs(executable, arguments, lambda: executable.compile_seconds)
        if self._target != "metal":
            subject.profile = functools.partial(profiler.profile, self._target == "cuda")
        subject.peak_bytes = lambda _: executable.planned_bytes()
        return subject

    def _inputs(self) -> list[Any]:
        assert self._staged
        return self._lent([found.value for found in self._staged.inputs])

    def _of_inputs(
        self, function: Callable[..., Any], arguments: list[Any], compiling: Callable[[], float]
    ) -> Subject:
        def reset() -> None:
            arguments[:] = self._inputs()

        has_effects = bool(self._abstract.jaxpr.effects)
        return Subject(
            lambda: function(*arguments),
            lambda outputs: _wait(outputs, has_effects),
            lambda: _are_used_up(arguments),
            reset,
            asynchronous=True,
            compiling=compiling,
        )

    def _lent(self, values: list[Any]) -> list[Any]:
        """Return the values on the device, with copies of any that a run could change or delete."""
        eqns = self._staged.jaxpr.eqns if self._staged else ()
        donates = not self._staged or any(any(e.params.get("donated_invars", ())) for e in eqns)

        def lend(value: Any) -> Any:
            if isinstance(value, jax.Ref):
                return jax.new_ref(jax.device_put(value[...], self._move_to))
            if isinstance(value, jax.Array) and donates:
                value = value.copy()
            return jax.device_put(value, self._move_to)

        lent = [lend(value) for value in values]
        _wait(lent, everything=any(isinstance(value, jax.Ref) for value in lent))
        return lent


@contextlib.contextmanager
def _compile_clock() -> Iterator[Callable[[], float]]:
    """Count the seconds that eager JAX compiles for. Tracing is left out, as its events nest."""
    seconds: list[float] = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("/jaxpr_to_mlir_module_duration", "/backend_compile_duration")):
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield lambda: math.fsum(seconds)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _are_used_up(values: list[Any]) -> bool:
    return any(isinstance(value, jax.Ref) or not staging.is_alive(value) for value in values)


def _wait(outputs: Any, everything: bool) -> None:
    """Wait for the outputs. Wait for all arrays if work may end in a Ref or in another object."""
    for leaf in jax.tree.leaves(outputs):
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()
        elif not isinstance(leaf, int | float | str):
            everything = True
    if everything:
        jax.block_until_ready(jax_devices.live_arrays())
        jax.effects_barrier()
