"""This module stages a cell for inspection and transforms it, leaving the notebook as it was."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from kernelext.backends.jax import (
    as_target,
    hooks,
    jit_arguments,
    refs,
    sharding,
    sparse,
    staging,
    transforms,
)
from kernelext.backends.jax.findings import at_equation, at_error
from kernelext.backends.jax.groups import cell_line
from kernelext.backends.jax.jaxprs import used_variables
from kernelext.backends.jax.looks import Looks
from kernelext.backends.jax.staging import NEEDS_VALUE, Staged, stage
from kernelext.backends.jax.symbols import Symbols, at_present_sizes
from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.model import Finding
from kernelext.support.errors import at_line

_NO_OUTPUTS = (
    "The cell outputs no array, so XLA drops its work as unused. "
    "End it in an expression, or name its outputs with --returns."
)
_CAUGHT = (
    "This needs an array's value, and your code catches the error that tracing raises. "
    "So this is the path that it takes under jax.jit, and the plain cell takes the other."
)
_IGNORED_PUT = (
    "Under jax.jit, device_put doesn't shard over Auto axes. "
    "Use jax.lax.with_sharding_constraint, or put the array in an earlier cell."
)


def capture(
    program: Program,
    request: Request,
    with_outputs: bool = False,
    questions: as_target.Questions | None = None,
    looks: Looks | None = None,
) -> tuple[Staged, tuple[Finding, ...]]:
    """Return the staged cell and its findings. `with_outputs` keeps outputs beside gradients.

    Given `questions`, the cell sees their target as its device, and they note what it asks.
    Given `looks`, a cell that has called a Pallas kernel can look at its arrays' values.
    """
    reach = Reach.of(program)
    symbols = Symbols(transforms.arrays_of(reach), request)
    function = program.for_inspection(request.returns, reach.helpers_use, unless_ref)
    abstract = any(isinstance(value, jax.ShapeDtypeStruct) for value in reach.values("jax"))
    stopped: list[Finding] = []
    noticed: list[Finding] = []

    @contextlib.contextmanager
    def as_asked() -> Iterator[None]:
        seeing = as_target.answering(questions, program) if questions else contextlib.nullcontext()
        with seeing, symbols.explaining(program):
            yield

    def looking(stand_ins: dict[int, Any]) -> contextlib.AbstractContextManager[None]:
        # Under --vmap or --dynamic a tracer stands for no one array.
        if not looks or examples or not hooks.LOOKS:
            return contextlib.nullcontext()
        arrays = reach.arrays["jax"]
        return looks.answering(program, {t.val: arrays[key].value for key, t in stand_ins.items()})

    def body(stand_ins: dict[int, Any]) -> list[Found]:
        try:
            with staging.caught() as errors, looking(stand_ins):
                outputs = arrays_in(function(*program.arguments(function)), stand_ins)
        except NEEDS_VALUE as error:
            error.args = (needs_value(error),)
            if not abstract:
                raise
            if looks:
                looks.refused = error
            message = f"The trace ends here. {error}"
            stopped.append(at_error("incomplete", error, program, message))
            return []
        lines = map(program.line_of, staging.by_the_user(errors))
        noticed.extend(Finding("approximate", line, _CAUGHT) for line in lines)
        if request.returns or request.transforms:
            return outputs
        return outputs + _stored(reach, [*stand_ins.values(), *(f.value for f in outputs)])

    with untouched(reach, noticed) as snapshot, sparse.watching_growth(program, reach, noticed):
        snapshot.save_values()
        levels, examples = transforms.examples(reach, request, symbols)
        with as_asked():
            staged = stage(reach, body, examples, symbols.types)
    _refuse_frozen(staged, program)
    of_jit = jit_arguments.findings(staged, program)
    derivative = next((each.kind for each in request.transforms if each.kind != "vmap"), None)
    if derivative:
        of_jit += jit_arguments.not_donating(staged, program, f"--{derivative}")
    if stopped:
        staged = _with_loose_ends(staged)
    elif not staged.jaxpr.eqns and not staged.inputs:
        raise no_arrays(program)
    elif request.transforms:
        with untouched(reach), as_asked():  # custom derivative rules are the user's code too
            staged = transforms.apply(staged, request, levels, symbols, with_outputs)
        has_jvp = any(each.kind == "jvp" for each in request.transforms)
        for eqn in transforms.without_forward_rule(staged.jaxpr) if has_jvp else ():
            message = "--jvp can't go through a `custom_vjp` function, which has no forward rule."
            raise at_line(cell_line(eqn, program), message)
    findings = [*staging.findings(), *dict.fromkeys(noticed), *stopped, *of_jit]
    findings += hooks.LOOKS.findings() if looks else ()
    findings += dict.fromkeys(questions.findings if questions else ())
    if not derivative:
        staged, of_donation = jit_arguments.donating(staged, program)
        findings += dict.fromkeys(of_donation)
    if symbols.types:
        jaxpr, symbolic = at_present_sizes(staged.jaxpr, symbols)
        staged = dataclasses.replace(staged, jaxpr=jaxpr, symbolic=symbolic)
    if not (stopped or staged.outputs or staged.jaxpr.effects):
        findings.append(Finding("no_outputs", program.body[-1].lineno, _NO_OUTPUTS))
    puts = filter(sharding.ignored_puts, staged.jaxpr.eqns)
    findings += dict.fromkeys(at_equation("sharding", eqn, program, _IGNORED_PUT) for eqn in puts)
    used = sparse.among(reach, staged.inputs)
    return dataclasses.replace(staged, sparse_inputs=used), tuple(findings)


def needs_value(error: Exception) -> str:
    """Reword JAX's error, which goes on to blame the arguments of a function that we wrote."""
    if advice := sparse.missing_nse(error):
        return advice
    if "devices() method" in str(error):
        return "A traced array is on no device. Ask jax.devices() or jax.default_backend() instead."
    if isinstance(error, jax.errors.TracerArrayConversionError):
        advice = "use jax.numpy in place of NumPy"
    reason = str(error).split("\n")[0].split(". See ")[0].rstrip(".")
    advice = advice or "select with jnp.where, or branch with lax.cond"
    return f"{reason}. Python can't see an array's value while it is traced: {advice}."


class _NoItems:
    def __getitem__(self, index: Any) -> None:
        return None


def unless_ref(container: Any) -> Any:
    """Hide a Ref's items, since to output the target of a final `r[0] = 1` would add a read."""
    return _NoItems() if isinstance(getattr(container, "ref", container), jax.Ref) else container


def arrays_in(outputs: dict[str, Any], stand_ins: dict[int, Any]) -> list[Found]:
    """Return the output arrays. A Ref that the cell made is frozen; the notebook's are left out."""
    found = Reach(through_code=False)
    found.add([Found(label or "result", value) for label, value in outputs.items()])
    given = set(map(id, stand_ins.values()))
    return [
        Found(label, jax.freeze(value) if isinstance(value, jax.Ref) else value)
        for label, value in found.arrays["jax"].values()
        if not isinstance(value, jax.ShapeDtypeStruct)
        and not (isinstance(value, jax.Ref) and id(value) in given)
    ]


def _stored(reach: Reach, known: list[Any]) -> list[Found]:
    """Return what the cell stored in the notebook's objects, as Flax does, so that XLA keeps it."""
    is_ours, seen = staging.tracer_test(), set(map(id, known))
    return [
        Found(f"new {label}", value)
        for key, (label, value) in reach.newcomers().arrays["jax"].items()
        if key not in seen and is_ours(value) and not isinstance(value, jax.Ref)
    ]


def _with_loose_ends(staged: Staged) -> Staged:
    """Make outputs of the values that a stopped trace had computed and not yet used."""
    jaxpr = staged.jaxpr
    used, dropped = used_variables(jaxpr), hooks.DropVar
    eqns, ends = [], []
    for eqn in jaxpr.eqns:
        outvars = [hooks.Var(v.aval) if isinstance(v, dropped) else v for v in eqn.outvars]
        eqns.append(eqn.replace(outvars=outvars))
        ends += [v for v in outvars if v not in used and isinstance(v.aval, jax.core.ShapedArray)]
    jaxpr = jaxpr.replace(eqns=eqns, outvars=ends)
    return dataclasses.replace(staged, jaxpr=jaxpr, outputs=["unfinished"] * len(ends))


def _refuse_frozen(staged: Staged, program: Program) -> None:
    for use, freeze in refs.uses_after_freeze(staged.jaxpr):
        where = f" on line {line}" if (line := cell_line(freeze, program)) else ""
        raise at_line(
            cell_line(use, program),
            f"this uses a Ref that was frozen{where}, which leaves it undefined. "
            "Use the array that `jax.freeze` returned.",
        )
