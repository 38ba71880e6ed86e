"""This module turns a JAX cell into a Trace. Nothing runs unless it looks at a kernel's values."""

import ast
import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelext.analysis import advice, costs, estimate, saved
from kernelext.backends.jax import graph, plan, refs, repeated_shapes, sparse
from kernelext.backends.jax.as_target import Questions
from kernelext.backends.jax.capture import capture
from kernelext.backends.jax.costs import promotions
from kernelext.backends.jax.groups import model_frames
from kernelext.backends.jax.looks import Looks
from kernelext.backends.jax.staging import Staged
from kernelext.backends.jax.xla import sparse as operations
from kernelext.backends.jax.xla.lowering import obstacle, platform_of
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.backends.jax.xla.recipe import Reading, XlaRecipe
from kernelext.backends.jax.xla.schedule import FREE
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Capture, Finding, Node, Stage, Trace
from kernelext.model.costs import Costs, Memory
from kernelext.model.estimate import Estimate
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.support.users_code import LAYER_LIBRARIES, package_of
from kernelext.targets import table

_LOOKED = (
    "This looks at values, so the cell was run up to here, with its Pallas kernels in their "
    "interpreter. The trace has the path that these values take. jax.jit would refuse this line."
)


def trace(program: Program, request: Request) -> Trace:
    progress.step("Tracing")
    target, sources = table.resolve(request.target, "jax"), Sources(program)
    questions = Questions(target)
    staged, findings = _captured(program, request, questions)
    readings = [_reading(staged, findings, sources, questions)]
    for other in (table.resolve(name, "jax") for name in request.beside):
        if all(each.differing(other) for each in readings):
            progress.step(f"Tracing for {other.name}")
            questions = Questions(other)
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # the cell's prints are shown once
                    again = _captured(program, request, questions)
            except Exception as error:
                error.add_note(f"This happened while the cell was traced for {other.name}.")
                raise
            readings.append(_reading(*again, sources, questions))
    shared = tuple(f for f in readings[0].findings if all(f in each.findings for each in readings))
    readings = [
        dataclasses.replace(each, findings=tuple(f for f in each.findings if f not in shared))
        for each in readings
    ]
    recipe = XlaRecipe(readings[0].program, target, readings=readings)
    kept = (each.label for at, each in enumerate(staged.inputs) if at not in staged.donated)
    dropped = program.dropped_updates(kept, request.returns, in_place=False)
    dropped += repeated_shapes.uncounted(program, staged.inputs)
    seen = _capture(staged, readings[0], shared, sources, dropped)
    return Trace(dataclasses.replace(seen, derived={}) if readings[1:] else seen, recipe)


def _captured(
    program: Program, request: Request, questions: Questions
) -> tuple[Staged, tuple[Finding, ...]]:
    staged, findings = capture(program, request, questions=questions, looks=(looks := Looks()))
    first = list(looks.lines)[:1]
    return staged, (*findings, *(Finding("approximate", line, _LOOKED) for line in first))


def read(
    program: Program, staged: Staged, findings: tuple[Finding, ...]
) -> tuple[Capture, AbstractProgram]:
    """Return the part of a trace that is the same for every target, and the program for XLA."""
    reading = _reading(staged, findings, sources := Sources(program))
    return _capture(staged, reading, reading.findings, sources), reading.program


def _reading(
    staged: Staged,
    findings: tuple[Finding, ...],
    sources: Sources,
    questions: Questions | None = None,
) -> Reading:
    stage, abstract = graph.read(staged, sources)
    sized = staged.symbolic.sized(stage) if staged.symbolic else stage
    findings += tuple(dict.fromkeys(operations.densified(operations.equations(abstract))))
    findings += tuple(dict.fromkeys(_advice(sized, abstract)))
    derived: dict[str, Callable[[], Stage]] = {}
    if refs.has_any(staged.jaxpr):
        drawn = sparse.terminals(staged.inputs, staged.sparse_inputs)
        derived["discharged"] = functools.partial(graph.discharged, abstract, drawn)
    if any(node.backward for node in stage.nodes):
        derived["saved"] = functools.partial(saved.within, sized)
    return Reading(abstract, stage, sized, derived, findings, questions)


def _capture(
    staged: Staged,
    first: Reading,
    findings: tuple[Finding, ...],
    sources: Sources,
    dropped: Sequence[str] = (),
) -> Capture:
    donated = [staged.inputs[at].label for at in staged.donated]
    is_sharded = bool(staged.placement and staged.placement.mesh.size > 1)

    def count(recipe: XlaRecipe) -> Costs:
        stage = _on_platform((recipe.reading or first).sized, platform_of(recipe.target))
        counted = costs.of(stage, _inputs(stage), lambda op: False, donated=donated)
        if not is_sharded:
            return counted
        try:
            return dataclasses.replace(counted, memory=_on_one_device(recipe))
        except Unavailable as reason:
            message = f"One device's memory isn't known, so that of all is shown. {reason}"
            recipe.findings.append(Finding("unavailable", None, message))
            return counted

    def estimated(trace: Trace, recipe: XlaRecipe) -> Estimate:
        stage = _on_platform((recipe.reading or first).sized, platform_of(recipe.target))
        if recipe.target.kind == "tpu":
            raise Unavailable("Time and memory aren't estimated for a TPU.")
        is_compiled = not obstacle(recipe.target)
        kernels = trace.kernels if is_compiled else None
        rows = len(trace.kernels) if trace.has_kernels else 0
        found = plan.of(recipe, stage, kernels)
        found = dataclasses.replace(found, gaps=(*found.gaps, *dropped))
        return estimate.of(found, recipe.target, rows)

    return Capture(
        "jax",
        _inputs(first.stage),
        sources.shown(),
        tuple(sources.origins),
        first.stage,
        (*findings, *sources.findings),
        table.names("jax"),
        sparse.layouts(staged.sparse_inputs),
        first.derived,
        count,
        advice=advice.on_kernels,
        estimate=estimated,
    )


def _on_one_device(recipe: XlaRecipe) -> Memory:
    """Follow a sharded program's memory in its HLO, since only XLA knows how it splits values."""
    stage = recipe.stage("hlo")
    fusions = {(*node.group, node.opens) for node in stage.nodes if node.op == "fusion"}
    fused = {node.id for node in stage.nodes if node.group in fusions}
    nodes = tuple(dataclasses.replace(n, outputs=()) if n.id in fused else n for n in stage.nodes)
    return costs.memory(dataclasses.replace(stage, nodes=nodes), _inputs(stage), FREE.__contains__)


def _inputs(stage: Stage) -> tuple[str, ...]:
    return tuple(node.name for node in stage.terminals if node.op == "input")


def _on_platform(stage: Stage, platform: str) -> Stage:
    """Leave out the branches of each `lax.platform_dependent` that are for other platforms."""
    nodes = stage.nodes
    for cond in (node for node in stage.nodes if node.op == "cond"):
        if spelled := dict(cond.details).get("branches_platforms"):
            branches = enumerate(ast.literal_eval(spelled))
            taken = next((at for at, names in branches if not names or platform in names), None)
            body, depth = (*cond.group, cond.opens), len(cond.group) + 1
            nodes = tuple(
                node
                for node in nodes
                if node.group[:depth] != body or node.group[depth] == f"branch {taken}"
            )
    return dataclasses.replace(stage, nodes=nodes)


def _raises_error(callback: Node) -> bool:
    """Say whether this is an Equinox check (Diffrax has many), which calls back only on failure."""
    return any(part.startswith("branched_error_if") for part in callback.group)


def _advice(stage: Stage, program: AbstractProgram) -> Iterator[Finding]:
    yield from advice.large_constants(stage)
    for node in stage.nodes:
        if node.effect in ("print", "callback") and not _raises_error(node):
            yield advice.host_sync(node.origins, f"`{node.op}`")
    for eqn, narrow, wide in promotions(program.jaxpr, _call_in_the_model):
        if _call_in_the_model(eqn):
            yield advice.promotion(program.tags.occurrences[program.tags.of(eqn)], narrow, wide)


def _call_in_the_model(eqn: Any) -> tuple[Any, ...]:
    """Return an equation's frames. All that one of Flax's layers does counts as one call."""
    frames = model_frames(eqn)
    return tuple(each for each in frames if package_of(each.filename) not in LAYER_LIBRARIES)
