"""This module checks XLA's executable for a JAX cell against one primitive at a time on the CPU."""

import bisect
import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable
from typing import Any

import jax

from kernelext.analysis.compare import ROUNDING, Tolerance, Verdict, compare
from kernelext.backends.jax import devices as jax_devices
from kernelext.backends.jax import graph, hooks
from kernelext.backends.jax import pallas as interpreter
from kernelext.backends.jax.capture import capture
from kernelext.backends.jax.executable import Cache, Executable
from kernelext.backends.jax.jaxprs import body_of, variables
from kernelext.backends.jax.staging import Staged, refuse_abstract, restage
from kernelext.backends.jax.xla.program import AbstractProgram, map_equations, refuse_freezing
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.features.check import Plan
from kernelext.features.check.jax import pallas, plain, script
from kernelext.features.check.jax.eager import Eager, evaluate, to_array
from kernelext.features.check.jax.emulation import Emulation
from kernelext.features.refs.tape import Stop
from kernelext.model import CheckRow, Finding
from kernelext.model.source import innermost_line
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError
from kernelext.targets import table

_compiled = Cache(8)
_OTHER_PATH = (
    "The kernels do what the traced program says, so tracing has changed what the cell does."
)
_AROUND = "XLA's code for the rest of the cell matches eager."
_NOT_COMPARED = "XLA's code for the rest of the cell wasn't checked."
_ON_DEVICE = (
    "Eager ran the Pallas kernels in their interpreter, which doesn't show that they are right."
)
_DROPPED_CAST = (
    "XLA drops a cast to a narrower float that is cast back. Keep it with "
    "`jax.lax.reduce_precision`, or set the compiler option `xla_allow_excess_precision` to False."
)


def check(
    program: Program, request: Request, plan: Plan, sources: Sources
) -> tuple[list[CheckRow], list[Finding]]:
    progress.step("Tracing")
    table.resolve("cpu", "jax")  # the reference needs it, and JAX_PLATFORMS may leave it out
    cpu = jax_devices.attached()["cpu:0"].device

    @functools.cache
    def traced() -> _Cell:
        return _Cell(program, request, sources, cpu, *capture(program, request, with_outputs=True))

    rows: list[CheckRow] = []
    findings: list[Finding] = []
    hooks.STAGING.require()  # this is no one target's lack
    if not (has_pallas := pallas.may_be_used(program)):
        findings += traced().findings
    for name in plan.targets_for("jax"):
        try:
            target = table.resolve(name, "jax")
            if not has_pallas:
                rows.append(traced().row(target, plan.tolerance))
                continue
            trial = pallas.Trial(
                program, sources, target, Emulation(sources, target, cpu, plan.limit)
            )
            with contextlib.redirect_stdout(io.StringIO()) if rows else contextlib.nullcontext():
                rows.append(_tried(trial, request, cpu, plan.tolerance, findings))
        except Unavailable as reason:
            rows.append(CheckRow(name, "unavailable", message=str(reason)))
    return rows, findings


class _Cell:
    """A _Cell is a traced cell, with its inputs and its references on the CPU."""

    def __init__(
        self,
        program: Program,
        request: Request,
        sources: Sources,
        cpu: Any,
        staged: Staged,
        findings: tuple[Finding, ...],
    ) -> None:
        refuse_abstract(staged.inputs, "A check needs values, and `{}` is a ShapeDtypeStruct.")
        if (placement := staged.placement) and placement.mesh.size > 1:
            raise UsageError(
                f"This cell is sharded over {placement.mesh.size} devices, and a check's reference "
                "runs on one. Check it unsharded, or compare `%%run_on` with `%%run_on --eager`."
            )
        self.staged = staged = _without_refs(staged)
        self.arguments = jax.device_put([*staged.consts, *(f.value for f in staged.inputs)], cpu)
        self.findings, self._sources, self._cpu = findings, sources, cpu
        self._eager = functools.cache(lambda: Eager(staged.jaxpr, self.arguments))
        # A transformed cell has no plain form.
        self._as_written = functools.cache(
            lambda: (
                {}
                if request.transforms
                else plain.run(program, request, cpu, interpreter.has_kernels(staged.jaxpr))
            )
        )

    def row(self, target: table.Target, tolerance: Tolerance) -> CheckRow:
        if not target.attached:
            raise Unavailable(
                f"XLA's code for {target.name} runs only on that device: it isn't emulated."
            )
        if not self.staged.outputs:
            raise Unavailable("The cell outputs no array.")
        jaxpr = _precise(self.staged.jaxpr)
        jaxpr = interpreter.interpreted(jaxpr) if target.kind == "cpu" else jaxpr
        abstract = graph.read(dataclasses.replace(self.staged, jaxpr=jaxpr), self._sources)[1]
        with jax.default_device(self._cpu):
            progress.step("Running the cell eagerly")
            return _row(
                abstract, self.arguments, self._eager(), self._as_written, target, tolerance
            )


def _tried(
    trial: pallas.Trial, request: Request, cpu: Any, tolerance: Tolerance, findings: list[Finding]
) -> CheckRow:
    """Check a cell that may call Pallas kernels on one target, and add to the findings."""
    target = trial.target
    try:
        cell = _Cell(trial.program, request, trial.sources, cpu, *trial.trace(request))
        findings += cell.findings
        if not interpreter.has_kernels(cell.staged.jaxpr):
            return cell.row(target, tolerance)
        emulated = trial.run(cell.staged, cell.arguments)
    except Stop as stop:
        return trial.stopped(stop)
    except AssertionError as error:
        if not trial.has_failed(error):
            raise
        return trial.failed(error)
    if not target.attached:
        rest = f" Nothing was compiled for {target.name}, and the rest of the cell ran on the CPU."
        return dataclasses.replace(emulated, message=emulated.message + rest)
    if not (cell.staged.outputs and trial.emulation.agrees):
        return dataclasses.replace(emulated, message=f"{emulated.message} {_NOT_COMPARED}")
    with contextlib.redirect_stdout(io.StringIO()):
        row = cell.row(target, tolerance)
    if row.status != "match":
        return dataclasses.replace(row, emulated=target.kind == "cpu" and emulated.emulated)
    if target.kind != "cpu" or not emulated.emulated:
        said = [_ON_DEVICE * emulated.emulated, row.message, *trial.emulation.notes]
        return dataclasses.replace(row, message=" ".join(filter(None, said)))
    message = " ".join(filter(None, [emulated.message, _AROUND, row.message]))
    return dataclasses.replace(
        emulated, message=message, compared=row.compared, max_abs_error=row.max_abs_error
    )


def _without_refs(staged: Staged) -> Staged:
    """Make each Ref's first contents an input, and its last contents an output."""
    refs = {at: f.label for at, f in enumerate(staged.inputs) if isinstance(f.value, jax.Ref)}
    if not refs:
        return staged
    try:
        refuse_freezing(staged.jaxpr, [found.label for found in staged.inputs])
    except Unavailable as reason:  # this is no one target's lack, so it gets no row
        raise UsageError(str(reason)) from None
    changed = [f"{label} (in place)" for label in refs.values()]
    outputs = [*staged.outputs, *changed]
    return restage(staged, staged.evaluate_purely, staged.reading(refs), outputs)


def _row(
    program: AbstractProgram,
    arguments: list[Any],
    eager: Eager,
    as_written: Callable[[], dict[str, Any]],
    target: table.Target,
    tolerance: Tolerance,
) -> CheckRow:
    device = jax_devices.attached()[f"{target.device_type}:0"].device
    inputs = jax.device_put(arguments[len(program.consts) :], device)
    executable = Executable(program, inputs, device, target, _compiled)
    outputs = _outputs(executable, inputs)
    verdicts = _verdicts(outputs, eager, program.outputs, tolerance)
    # Apple's plugins run a program, but don't show its kernels.
    kernels = () if target.kind == "metal" else executable.recipe().kernels()
    calls = sum(kernel.calls for kernel in kernels if kernel.language == "library")
    row = CheckRow(
        target.name,
        "match",
        kernels_run=sum(kernel.calls for kernel in kernels) - calls,
        library_calls=calls,
        max_abs_error=max(verdict.error for verdict in verdicts),
        compared=program.outputs,
    )
    wrong = next((verdict for verdict in verdicts if verdict.message), None)
    if not wrong:
        if other := _unlike_plain(as_written(), eager, program.outputs, tolerance):
            return dataclasses.replace(
                row,
                status="mismatch",
                max_abs_error=other.error,
                message=f"{other.message} {_OTHER_PATH}",
                mismatch=other.mismatch,
            )
        rounded = (label for label, v in zip(program.outputs, verdicts, strict=True) if v.rounded)
        return dataclasses.replace(row, message=next(map(ROUNDING.format, rounded), ""))
    progress.step("Compiling the cell up to each line, to find the first that is wrong")
    path = _first_wrong(program.jaxpr, arguments, device, tolerance)
    origins = program.tags.origins("".join(f"kx{program.tags.of(eqn)}x" for eqn in path))
    line = innermost_line(origins)
    # XLA may have simplified that very operation away, and that may be the fault.
    exact = [k for k in kernels if set(origins) & set(k.origins)]
    kernel = next(iter(exact or [k for k in kernels if line in k.lines]), None)
    lines = [n for n, found in kernel.links.items() if set(origins) & set(found)] if kernel else []
    note = f" There is no float64 reference: {eager.inexact}" if eager.inexact else ""
    note += f" {_DROPPED_CAST}" * wrong.drops_cast
    if line and not kernel and target.kind != "metal":
        note += " XLA rewrote that line, and no kernel is left of it."
    row = dataclasses.replace(
        row,
        status="mismatch",
        line=line,
        message=Finding.about("mismatch", origins, wrong.message + note).message,
        mismatch=wrong.mismatch,
        kernel=kernel,
        kernel_lines=tuple(sorted(lines)),
    )
    text = script.write(program, inputs, eager, row, target, tolerance)
    return dataclasses.replace(row, script=text)


def _unlike_plain(
    plain: dict[str, Any], eager: Eager, labels: Any, tolerance: Tolerance
) -> Verdict | None:
    """Judge the plain cell's values by the traced program, which the kernels have just matched."""
    values = [plain.get(label, value) for label, value in zip(labels, eager.values, strict=True)]
    for verdict in _verdicts(values, eager, labels, tolerance):
        if wrong := verdict.mismatch:
            swapped = dataclasses.replace(wrong, got=wrong.expected, expected=wrong.got, exact=None)
            return verdict._replace(mismatch=swapped)
        if verdict.message:
            return verdict._replace(message="An output's type or shape isn't the plain cell's.")
    return None


def _outputs(executable: Executable, inputs: list[Any]) -> list[Any]:
    # On the CPU these are the notebook's own arrays, which a donation would delete.
    lent = [each.copy() if at in executable.donated else each for at, each in enumerate(inputs)]
    return list(progress.interruptibly(lambda: jax.block_until_ready(executable(*lent))))


def _verdicts(outputs: list[Any], eager: Eager, labels: Any, tolerance: Tolerance) -> list[Verdict]:
    return [
        compare(label, to_array(value), at, eager, tolerance)
        for at, (label, value) in enumerate(zip(labels, outputs, strict=True))
    ]


def _first_wrong(jaxpr: Any, arguments: list[Any], device: Any, tolerance: Tolerance) -> list[Any]:
    """Return the first equation that makes the program wrong, after the calls that enclose it."""
    used = {var: at for at, eqn in enumerate(jaxpr.eqns) for var in variables(eqn.invars)}
    used |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
    consts = jax.device_get(arguments[: len(jaxpr.constvars)])
    there = jax.device_put(arguments[len(consts) :], device)

    def prefix(count: int, outputs: list[Any]) -> Any:
        names = jaxpr.debug_info.with_unknown_names()
        return jaxpr.replace(eqns=jaxpr.eqns[:count], outvars=outputs, debug_info=names)

    def is_wrong(at: int) -> bool:
        made = (var for eqn in jaxpr.eqns[: at + 1] for var in eqn.outvars)
        needed = (var for var in made if used.get(var, -1) > at)
        live = [var for var in needed if isinstance(var.aval, jax.core.ShapedArray)]
        cut = prefix(at + 1, live)
        executable = Executable(AbstractProgram(cut, consts), there, device)
        outputs = _outputs(executable, there)
        verdicts = _verdicts(outputs, Eager(cut, arguments), [""] * len(live), tolerance)
        return any(verdict.message for verdict in verdicts)

    at = bisect.bisect_left(range(len(jaxpr.eqns)), True, key=is_wrong)
    if at == len(jaxpr.eqns):  # a body that goes wrong only together with its caller
        return []
    eqn = jaxpr.eqns[at]
    if not (body := body_of(eqn)):
        return [eqn]
    inputs = evaluate(interpreter.interpreted(prefix(at, list(eqn.invars))), arguments)
    if any(isinstance(value, jax.Ref) for value in inputs):
        return [eqn]
    return [eqn, *_first_wrong(body.jaxpr, [*body.consts, *inputs], device, tolerance)]


def _precise(jaxpr: Any) -> Any:
    """Ask for full precision in products. A GPU's default is TF32, which is no kernel's fault."""
    highest = (jax.lax.Precision.HIGHEST,) * 2

    def changes(eqn: Any) -> dict[str, Any]:
        is_product = eqn.primitive.name in ("dot_general", "conv_general_dilated")
        default = is_product and eqn.params["precision"] is None
        return {"params": eqn.params | {"precision": highest}} if default else {}

    return map_equations(jaxpr, changes)
