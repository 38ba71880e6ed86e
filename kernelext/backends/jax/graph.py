"""This module builds a JAX cell's `jaxpr` and `discharged` stages, linked to the cell's lines."""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import costs, hooks, jit_options, refs, sharding, sparse
from kernelext.backends.jax.groups import model_frames
from kernelext.backends.jax.jaxprs import ClosedJaxpr, variables
from kernelext.backends.jax.reader import Reader
from kernelext.backends.jax.staging import Staged
from kernelext.backends.jax.symbols import Symbolic
from kernelext.backends.jax.xla.program import AbstractProgram, Tags
from kernelext.cell.sources import Frame, Sources
from kernelext.model import Module, Node, Origin, Stage
from kernelext.support.errors import Unavailable, first_line
from kernelext.support.garbage import uncollected

_MOST_VALUES = 6


@uncollected()
def read(staged: Staged, sources: Sources) -> tuple[Stage, AbstractProgram]:
    """Return the `jaxpr` stage, and the program for XLA, whose tags lead to the same origins."""
    tags, shown = Tags(), staged.symbolic or Symbolic(staged.jaxpr)
    known: dict[int, tuple[Frame, ...]] = {}
    touching = functools.cache(lambda: _by_variable(shown.jaxpr))

    def own(eqn: Any) -> tuple[Frame, ...]:
        if id(eqn) not in known:
            known[id(eqn)] = tuple((frame.filename, frame.line) for frame in model_frames(eqn))
        return known[id(eqn)]

    def place(
        eqns: tuple[Any, ...], backward: bool, modules: tuple[Module, ...]
    ) -> tuple[Origin, ...]:
        frames = [frame for eqn in eqns for frame in own(eqn)]
        if not frames:  # --jvp's tangent, or --grad's sum of outputs
            near = next(filter(sources.places, map(own, _nearest(eqns[0], touching()))), ())
            frames += [frame for frame in near if sources.places([frame])][:1]
        origin = sources.operation(eqns[-1].primitive.name, frames, modules)
        tags.record(tuple(map(tags.of, eqns)), origin, backward)
        tags.share(eqns[-1], shown.twin(eqns[-1]))
        loops = [shown.twin(eqn) for eqn in eqns[:-1] if eqn.primitive.name in ("scan", "while")]
        trips: list[Any] = list(map(costs.trips, loops))
        tags.runs[origin.id] = None if None in trips else math.prod(trips)
        return (origin,)

    inputs = sparse.terminals(staged.inputs, staged.sparse_inputs)
    stage = Reader(shown.jaxpr, place, shown.twin).stage("jaxpr", inputs, staged.outputs)
    # Constants move to the host, so that a result keeps no device memory alive.
    consts = [np.asarray(c) if _is_plain_array(c) else c for c in staged.consts]
    stage = _with_values(stage, consts)
    labels = tuple(found.label for found in staged.inputs)
    placement, outputs = staged.placement, tuple(staged.outputs)
    if placement:
        stage = sharding.on_terminals(stage, staged.inputs, placement)
    return stage, AbstractProgram(
        staged.jaxpr,
        consts,
        labels,
        outputs,
        tags,
        placement=placement,
        donated=staged.donated,
        options=jit_options.merged(staged.options),
        symbolic=staged.symbolic and staged.symbolic.jaxpr,
        ends=_ends(stage, sources),
    )


def _ends(stage: Stage, sources: Sources) -> tuple[tuple[Origin, ...], ...]:
    """Return each output's origins. An input that is output as it is gets the cell's last line."""
    made = {node.id: node.origins for node in stage.nodes}
    outputs = (node for node in stage.terminals if node.op == "output" and not node.group)
    found = (next((made.get(edge.node) for edge in node.inputs), None) for node in outputs)
    return tuple(each or (sources.last_line(),) for each in found)


def _with_values(stage: Stage, consts: list[Any]) -> Stage:
    """Show the values of the program's own constants, which come first, with a CRC if long."""
    values = iter(consts)

    def described(node: Node) -> Node:
        value = next(values, None) if node.op == "constant" else None
        if not isinstance(value, np.ndarray):  # such as a Ref, or a key
            return node
        flat = np.ascontiguousarray(value).reshape(-1)
        shown = " ".join(map(str, flat[:_MOST_VALUES]))
        if flat.size > _MOST_VALUES:
            shown += f" … (CRC {zlib.crc32(flat.view(np.uint8).data):08x})"
        return dataclasses.replace(node, details=(("value", shown),))

    return dataclasses.replace(stage, terminals=tuple(map(described, stage.terminals)))


def _by_variable(jaxpr: Any) -> dict[Any, list[Any]]:
    """Map each variable to the equation that makes it, followed by those that use it."""
    touching = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for variable in variables((*eqn.outvars, *eqn.invars)):
            touching[variable].append(eqn)
    return touching


def _nearest(eqn: Any, touching: dict[Any, list[Any]]) -> Iterator[Any]:
    """Yield the equation, and then those that share variables with it, nearest first."""
    found, seen = [eqn], {id(eqn)}
    for each in found:
        yield each
        for variable in variables((*each.invars, *each.outvars)):
            beside = touching.get(variable, ())
            found += [other for other in beside if id(other) not in seen]
            seen.update(map(id, beside))


def _is_plain_array(value: Any) -> bool:
    extended = jax.dtypes.extended
    return isinstance(value, jax.Array) and not jax.dtypes.issubdtype(value.dtype, extended)


def discharged(program: AbstractProgram, inputs: list[sparse.Input]) -> Stage:
    """Return the program made pure: each Ref's contents go in, and come out again at the end."""

    def place(eqns: tuple[Any, ...], *_: object) -> tuple[Origin, ...]:
        return program.tags.origins("".join(str(eqn.source_info.name_stack) for eqn in eqns))

    tagged = program.tagged(keep_frames=True)
    try:
        with program.as_traced():
            pure = hooks.discharge_state(ClosedJaxpr(tagged, program.consts)).jaxpr
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"JAX can't discharge these Refs. {first_line(error)}") from error
    labelled = zip(program.inputs, tagged.invars, strict=True)
    outputs = [*program.outputs, *(f"new {label}" for label, var in labelled if refs.is_ref(var))]
    return Reader(pure, place).stage("discharged", inputs, outputs)
