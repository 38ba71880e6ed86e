"""This module lists a JAX program's launches and its memory on one device, for an estimate."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from kernelext.analysis import costs
from kernelext.backends.jax import roles, work
from kernelext.backends.jax.xla import memory
from kernelext.backends.jax.xla.recipe import XlaRecipe
from kernelext.model import Kernel, Stage, Value
from kernelext.model.estimate import Arrays, Plan, Step
from kernelext.model.saved import Saved
from kernelext.support.errors import Unavailable

_NO_FUSIONS = (
    "activations, and all work other than matrix products and convolutions (XLA's kernels aren't "
    "known here)"
)
_UNNAMED = {"padding": "the gaps in XLA's arena", "constant": "constants"}
_PREALLOCATED = 0.75  # of an NVIDIA or AMD card's memory, unless the user says otherwise
_PREALLOCATES = (
    "JAX takes only 75% of the card's memory unless XLA_PYTHON_CLIENT_MEM_FRACTION is raised, and "
    "this needs more."
)


def of(recipe: XlaRecipe, stage: Stage, kernels: Sequence[Kernel] | None) -> Plan:
    """`stage` is the jaxpr. `kernels` is None where XLA can't compile for the target."""
    if kernels is None:
        return _without_xla(recipe, stage)
    buffers, origins = memory.read(recipe.lowering.compiled.dumps.memory, recipe.module)
    alive = list(_named(buffers, recipe, stage))
    peak, card = sum(each.nbytes for each in alive), recipe.target.card
    is_over_default = bool(card and _PREALLOCATED * card.memory_bytes < peak <= card.memory_bytes)
    return Plan(
        _steps(kernels, True, len(recipe.program.inputs)),
        alive,
        origins,
        costs.work(stage.nodes),
        (),
        _loops(kernels),
        (_PREALLOCATES,) * is_over_default,
        is_over_default,
    )


def _steps(kernels: Sequence[Kernel], are_rows: bool, inputs: int) -> list[Step]:
    steps = [
        Step(kernel, at if are_rows else None, "xla", 1 if kernel.runs is None else kernel.runs)
        for at, kernel in enumerate(kernels)
        if kernel.runs != 0
    ]
    return [*(dataclasses.replace(first, graph_inputs=inputs) for first in steps[:1]), *steps[1:]]


def _loops(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return (costs.LATER_TRIPS,) * any(kernel.runs is None for kernel in kernels)


def _named(buffers: list[memory.Buffer], recipe: XlaRecipe, stage: Stage) -> Iterator[Arrays]:
    """Give each of XLA's buffers its kind, and the user's name for it."""
    inputs, outputs = roles.of_terminals(stage)
    labels, backward = recipe.program.parameters, recipe.program.tags.backward
    # HLO has each output's size on one device, which is how its buffer is told from the others.
    entry = recipe.module.computations[recipe.module.entry].instructions.values()
    values = next(each.values for each in entry if each.is_root)
    results = collections.defaultdict(list)
    for (end, kind), value in zip(outputs[::-1], values[::-1], strict=False):
        results[_nbytes(value)].append(Arrays(end.name, kind, _nbytes(value), 1, value))
    weights = set()
    for buffer in (each for each in buffers if each.role in ("argument", "donated")):
        label = labels.get(buffer.scope, "")
        kind, alike = inputs.get(label, "other"), results[buffer.nbytes]
        if buffer.role == "donated" and alike:  # an output is written over it
            alike.remove(next((each for each in alike if each.kind == kind), alike[0]))
        if kind == "weights" and buffer.value:
            weights.add(tuple(sorted(buffer.value.shape)))
        yield Arrays(label, kind, buffer.nbytes, 1, buffer.value)
    for buffer in buffers:
        if buffer.role == "result" and results[buffer.nbytes]:
            yield results[buffer.nbytes].pop()
        elif buffer.role == "temporary":
            is_gradient = buffer.value and tuple(sorted(buffer.value.shape)) in weights
            is_gradient = is_gradient and any(origin.id in backward for origin in buffer.origins)
            kind = "gradients" if is_gradient else "activations"
            yield Arrays("", kind, buffer.nbytes, 1, buffer.value, buffer.origins)
        elif buffer.role not in ("argument", "donated"):
            yield Arrays(_UNNAMED.get(buffer.role, ""), "other", buffer.nbytes)


def _without_xla(recipe: XlaRecipe, stage: Stage) -> Plan:
    """Return what any compiler would have to do: the products, on the inputs and outputs."""
    program = recipe.program
    if program.placement and program.placement.mesh.size > 1:
        raise Unavailable("A sharded cell can't be estimated where XLA can't compile it.")
    inputs, outputs = roles.of_terminals(stage)
    donated = {program.inputs[at] for at in program.donated}
    given = [(n, inputs[n.name]) for n in stage.terminals if n.op == "input" and n.outputs]
    by_id = {node.id: node for node in stage.terminals}
    ends = [(end, kind) for end, kind in outputs if end.inputs[0].node not in by_id]
    alive = [
        Arrays(node.name, kind, _nbytes(node.outputs[0]), 1, node.outputs[0])
        for node, kind in (*given, *ends)
        if not (node.op == "input" and node.name in donated)
    ]
    products = work.products(stage)
    return Plan(
        _steps(products, False, len(program.inputs)),
        alive,
        (),
        {},
        (_NO_FUSIONS,),
        _loops(products),
    )


def _nbytes(value: Value) -> int:
    return Saved("", "", *value, ()).nbytes or 0
