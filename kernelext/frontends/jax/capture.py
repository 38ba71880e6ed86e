"""Stages a cell for inspection, leaving the notebook as it was, and applies `--grad`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.snapshot import untouched
from kernelext.errors import UsageError
from kernelext.frontends.jax import sparse
from kernelext.frontends.jax.staging import NEEDS_VALUE, Staged, restage, stage
from kernelext.frontends.request import Request
from kernelext.model import Finding

_NO_OUTPUTS = (
    "The cell outputs no array, so XLA drops all that has no effect. "
    "End it in an expression, or name its outputs with --returns."
)


def capture(
    program: Program, request: Request, with_outputs: bool = False
) -> tuple[Staged, tuple[Finding, ...]]:
    """`with_outputs` keeps the cell's own outputs before its gradients."""
    reach = Reach.of(program)
    function = program.for_inspection(request.returns, reach.helpers_use)
    abstract = any(isinstance(f.value, jax.ShapeDtypeStruct) for f in reach.arrays["jax"].values())
    stopped: list[Finding] = []
    grown: list[Finding] = []

    def body(_: dict[int, Any]) -> list[Found]:
        try:
            return _arrays_in(function(*program.arguments(function)))
        except NEEDS_VALUE as error:
            if not abstract:
                error.args = (needs_value(error),)
                raise
            message = f"The trace ends here. {needs_value(error)}"
            stopped.append(Finding("incomplete", program.line_of(error), message))
            return []

    with untouched(reach) as snapshot, sparse.watching_growth(program, reach, grown):
        snapshot.save_values()
        staged = stage(reach, body)
    used = sparse.among(reach, staged.inputs)
    staged = dataclasses.replace(staged, sparse_inputs=used)
    if stopped:
        return _with_loose_ends(staged), tuple(stopped)
    if not staged.jaxpr.eqns and not staged.inputs:
        raise no_arrays(program)
    if request.grad:
        with untouched(reach):  # custom derivative rules are the user's code too
            staged = _gradient(staged, request, with_outputs)
        staged = dataclasses.replace(staged, sparse_inputs=used)
    if staged.outputs or staged.jaxpr.effects:
        return staged, tuple(grown)
    return staged, (Finding("no_outputs", program.body[-1].lineno, _NO_OUTPUTS),)


def needs_value(error: Exception) -> str:
    """JAX's own message goes on to blame arguments of a function that the user never wrote."""
    if advice := sparse.missing_nse(error):
        return advice
    reason = str(error).split("\n")[0].split(". See ")[0].rstrip(".")
    return (
        f"{reason}. Python can't see an array's value while it is traced: "
        "select with jnp.where, or branch with lax.cond."
    )


def _arrays_in(outputs: dict[str, Any]) -> list[Found]:
    found = Reach()
    found.add([Found(label or "result", value) for label, value in outputs.items()])
    arrays = found.arrays["jax"].values()
    return [f for f in arrays if not isinstance(f.value, jax.Ref | jax.ShapeDtypeStruct)]


def _with_loose_ends(staged: Staged) -> Staged:
    """Output what a stopped trace had computed and not yet used."""
    jaxpr = staged.jaxpr
    used = {atom for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, core.Var)}
    eqns, ends = [], []
    for eqn in jaxpr.eqns:
        outvars = [core.Var(v.aval) if isinstance(v, core.DropVar) else v for v in eqn.outvars]
        eqns.append(eqn.replace(outvars=outvars))
        ends += [v for v in outvars if v not in used and isinstance(v.aval, jax.core.ShapedArray)]
    jaxpr = jaxpr.replace(eqns=eqns, outvars=ends)
    return dataclasses.replace(staged, jaxpr=jaxpr, outputs=["unfinished"] * len(ends))


def _is_floating(value: Any) -> bool:
    return not isinstance(value, jax.Ref) and bool(jnp.issubdtype(value.dtype, jnp.floating))


def _gradient(staged: Staged, request: Request, with_outputs: bool) -> Staged:
    floating = [found for found in staged.inputs if _is_floating(found.value)]
    wanted = {id(found) for found in (request.chosen(floating) if request.wrt else floating)}
    argnums = tuple(i for i, found in enumerate(staged.inputs) if id(found) in wanted)
    if not argnums:
        raise UsageError("--grad needs a floating-point input, and this cell reads none.")
    if not any(_is_floating(var.aval) for var in staged.jaxpr.outvars):
        raise UsageError("--grad needs a floating-point output, and this cell has none.")

    def total(*arrays: Any) -> Any:
        outputs = jax.core.eval_jaxpr(staged.jaxpr, staged.consts, *arrays)
        sums = [jnp.sum(o) if jnp.ndim(o) else o for o in outputs if _is_floating(jax.typeof(o))]
        return sum(sums[1:], sums[0]), outputs if with_outputs else []

    labels = [f"grad {staged.inputs[i].label}" for i in argnums]
    gradient = jax.grad(total, argnums, has_aux=True)
    labels = staged.outputs * with_outputs + labels
    return restage(lambda *arrays: gradient(*arrays)[::-1], staged.inputs, labels)
