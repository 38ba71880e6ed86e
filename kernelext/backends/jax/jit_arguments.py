"""This module honours the arguments of the `jax.jit` functions that a cell calls.

In a plain cell each such call is a program of its own. In a traced cell it is nested in ours, where
JAX ignores some of its arguments, so they are carried over to the whole cell.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks, jit_options, sharding
from kernelext.backends.jax.findings import at_equation
from kernelext.backends.jax.jaxprs import used_variables, variables
from kernelext.backends.jax.staging import Staged
from kernelext.backends.jax.xla.placement import spelled
from kernelext.cell.program import Program
from kernelext.model import Finding

_KIND = "jit_argument"
_WHOLE_CELL = (
    "XLA compiles the cell as one program, so these compiler_options apply to all of it. "
    "Put the call in a cell of its own to see just its kernels."
)


def donating(staged: Staged, program: Program) -> tuple[Staged, list[Finding]]:
    """Mark the inputs that the cell donates, and make an output of the last result in each."""
    jaxpr, findings = staged.jaxpr, []
    if not any(map(_donations, jaxpr.eqns)):
        return staged, []
    inputs = dict(zip(jaxpr.invars, staged.inputs, strict=True))
    # What is donated of a NumPy array or a constant is a copy, made for that call.
    copied = {*jaxpr.constvars, *(v for v, f in inputs.items() if isinstance(f.value, np.ndarray))}
    last_use = {var: at for at, eqn in enumerate(jaxpr.eqns) for var in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
    holder = {var: var for var in jaxpr.invars}  # by variable, the input whose buffer it is in
    eqns = list(jaxpr.eqns)

    def named(donated: list[Any]) -> str:
        first = (
            f"`{inputs[donated[0]].label}`" if donated[0] in inputs else donated[0].aval.str_short()
        )
        return first + f" and {len(donated) - 1} more" * (len(donated) > 1)

    for at, eqn in enumerate(jaxpr.eqns):
        if not (donated := _donations(eqn)):
            continue
        results = [hooks.Var(v.aval) if isinstance(v, hooks.DropVar) else v for v in eqn.outvars]
        eqns[at], pairs = eqn.replace(outvars=results), _pairs(donated, results)
        if unused := [var for var in donated if var not in pairs]:
            message = f"Donating {named(unused)} saves nothing, as no result of that size is left."
            findings.append(at_equation(_KIND, eqn, program, message))
        if needed := [var for var in pairs if last_use[var] > at and var not in copied]:
            message = (
                f"This call deletes what it donates, and the cell needs {named(needed)} later, "
                "so a real run would raise. Use the call's result, or don't donate it."
            )
            findings.append(at_equation("unsupported", eqn, program, message))
        for var, result in pairs.items():
            if var in holder and last_use[var] == at:
                holder[result] = holder.pop(var)
    ends = {given: var for var, given in holder.items() if var is not given}
    ends = {var: ends[var] for var in jaxpr.invars if var in ends}
    outputs = list(zip(jaxpr.outvars, staged.outputs, strict=True))
    kept = set(variables(jaxpr.outvars))
    outputs += [(var, f"new {inputs[v].label}") for v, var in ends.items() if var not in kept]
    if _pairs(list(ends), variables(var for var, _ in outputs)) != ends:
        # JAX pairs inputs with outputs by their order, and another pairing would cost copies.
        rank = {id(var): at for at, var in enumerate(ends.values())}
        outputs.sort(key=lambda output: rank.get(id(output[0]), len(rank)))
    names = jaxpr.debug_info.with_unknown_names()
    return dataclasses.replace(
        staged,
        jaxpr=jaxpr.replace(eqns=eqns, outvars=[var for var, _ in outputs], debug_info=names),
        outputs=[label for _, label in outputs],
        donated=tuple(at for at, var in enumerate(jaxpr.invars) if var in ends),
    ), findings


def not_donating(staged: Staged, program: Program, flag: str) -> list[Finding]:
    message = f"{flag} needs this call's inputs again, so they aren't donated."
    calls = filter(_donations, staged.jaxpr.eqns)
    return list(dict.fromkeys(at_equation(_KIND, eqn, program, message) for eqn in calls))


def _donations(eqn: Any) -> list[Any]:
    """Return the arrays that a call donates. JAX leaves alone one that the function ignores."""
    flags = eqn.params["donated_invars"] if eqn.primitive.name == "jit" else ()
    if not any(flags):
        return []
    body = eqn.params["jaxpr"].jaxpr
    used, operands = used_variables(body), zip(eqn.invars, body.invars, flags, strict=True)
    given = (
        atom for atom, var, flag in operands if flag and (var in used or eqn.params["keep_unused"])
    )
    return [v for v in dict.fromkeys(variables(given)) if isinstance(v.aval, jax.core.ShapedArray)]


def _pairs(donated: Sequence[Any], results: Sequence[Any]) -> dict[Any, Any]:
    """Give each donated array's buffer to a result, as JAX does: first by type, then by size."""
    pairs: dict[Any, Any] = {}
    keys: tuple[Callable[[Any], Hashable], ...] = lambda a: (a.shape, a.dtype), lambda a: a.size
    for key in keys:
        free, taken = collections.defaultdict[Hashable, list[Any]](list), set(pairs.values())
        for result in reversed(results):
            if result not in taken and isinstance(result.aval, jax.core.ShapedArray):
                free[key(result.aval)].append(result)
        for var in donated:
            if var not in pairs and free[key(var.aval)]:
                pairs[var] = free[key(var.aval)].pop()
    return pairs


def findings(staged: Staged, program: Program) -> list[Finding]:
    """Say which options, shardings and layouts can't be honoured as a plain cell would."""
    kinds = of_options, _of_layouts, _of_shardings
    return list(dict.fromkeys(finding for each in kinds for finding in each(staged, program)))


def of_options(staged: Staged, program: Program) -> Iterator[Finding]:
    options = jit_options.merged(staged.options)
    is_alone = len(staged.jaxpr.eqns) <= len(staged.options)
    for call in staged.options:
        if differing := [name for name, value in call.options.items() if options[name] != value]:
            message = (
                f"XLA compiles the cell as one program, with an earlier call's `{differing[0]}`. "
                "Put this call in a cell of its own."
            )
            yield at_equation(_KIND, call, program, message)
        elif not is_alone or any(
            other.options.keys() < call.options.keys() for other in staged.options
        ):
            yield at_equation(_KIND, call, program, _WHOLE_CELL)
        if "xla_dump_to" in call.options:
            message = "`xla_dump_to` is ignored where stages are shown, as they are XLA's dumps."
            yield at_equation(_KIND, call, program, message)


def _of_layouts(staged: Staged, program: Program) -> Iterator[Finding]:
    for eqn in (eqn for eqn in staged.jaxpr.eqns if eqn.primitive.name == "jit"):
        params = eqn.params
        shardings = (*params["in_shardings"], *params["out_shardings"])
        kinds = {getattr(each, "memory_kind", None) for each in shardings} - {None, "device"}
        if kinds or any((*params["in_layouts"], *params["out_layouts"])):
            message = (
                "This call's layouts and memory kinds aren't applied: XLA compiles the cell as one "
                "program, whose inputs and outputs have the defaults."
            )
            yield at_equation(_KIND, eqn, program, message)


def _of_shardings(staged: Staged, program: Program) -> Iterator[Finding]:
    inputs = dict(zip(staged.jaxpr.invars, staged.inputs, strict=True))
    for eqn, var, asked in sharding.in_shardings(staged.jaxpr):
        if var not in inputs or not (has := sharding.of_array(inputs[var].value)):
            continue
        rank = inputs[var].value.ndim
        if has.mesh.shape == asked.mesh.shape and _split(has, rank) != _split(asked, rank):
            message = (
                f"`{inputs[var].label}` is sharded as {spelled(has.spec, rank)} and in_shardings "
                f"asks for {spelled(asked.spec, rank)}, so a real run would raise. Reshard it "
                "first, with jax.device_put."
            )
            yield at_equation("unsupported", eqn, program, message)


def _split(named: Any, rank: int) -> list[list[str]]:
    """Return, for each of an array's axes, the mesh's axes that really split it."""
    parts = [*named.spec.partitions, *[None] * rank][:rank]
    return [
        [axis for axis in jax.tree.leaves(part) if named.mesh.shape[axis] > 1] for part in parts
    ]
