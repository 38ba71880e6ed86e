"""This module turns a JAX cell into a Trace, without executing any of its operations."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from kernelext.analysis import advice, costs, saved
from kernelext.backends.jax import graph, refs, sparse
from kernelext.backends.jax.capture import capture
from kernelext.backends.jax.costs import promotions
from kernelext.backends.jax.groups import is_transposed, user_frames
from kernelext.backends.jax.staging import Staged
from kernelext.backends.jax.xla import sparse as operations
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.backends.jax.xla.recipe import XlaRecipe
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Capture, Finding, Node, Stage, Trace
from kernelext.model.source import innermost_line
from kernelext.support import progress
from kernelext.targets import table


def trace(program: Program, request: Request) -> Trace:
    progress.step("Tracing")
    target = table.resolve(request.target, "jax")
    seen, abstract = read(program, *capture(program, request))
    return Trace(seen, XlaRecipe(abstract, target))


def read(
    program: Program, staged: Staged, findings: tuple[Finding, ...]
) -> tuple[Capture, AbstractProgram]:
    """Return the part of a trace that is the same for every target, and the program for XLA."""
    sources = Sources(program)
    stage, abstract = graph.read(staged, sources)
    inputs = tuple(node.name for node in stage.terminals if node.op == "input")
    findings += tuple(dict.fromkeys(operations.densified(operations.equations(abstract))))
    findings += tuple(dict.fromkeys(_advice(stage, staged.jaxpr, sources)))
    derived: dict[str, Callable[[], Stage]] = {}
    if refs.has_any(staged.jaxpr):
        drawn = sparse.terminals(staged.inputs, staged.sparse_inputs)
        derived["discharged"] = functools.partial(graph.discharged, abstract, drawn)
    if any(node.backward for node in stage.nodes):
        derived["saved"] = functools.partial(saved.within, stage)
    seen = Capture(
        "jax",
        inputs,
        sources.shown(),
        tuple(sources.origins),
        stage,
        findings,
        table.names("jax"),
        sparse.layouts(staged.sparse_inputs),
        derived,
        lambda _: costs.of(stage, inputs, lambda op: False),
        advice=advice.on_kernels,
    )
    return seen, abstract


def _raises_error(callback: Node) -> bool:
    """Say whether this is an Equinox check (Diffrax has many), which calls back only on failure."""
    return any(part.startswith("branched_error_if") for part in callback.group)


def _advice(stage: Stage, jaxpr: Any, sources: Sources) -> Iterator[Finding]:
    yield from advice.large_constants(stage)
    for node in stage.nodes:
        if node.effect in ("print", "callback") and not _raises_error(node):
            yield advice.host_sync(innermost_line(node.origins), f"`{node.op}`")
    for eqn, narrow, wide in promotions(jaxpr, lambda eqn: tuple(user_frames(eqn))):
        frames = [(frame.filename, frame.line) for frame in user_frames(eqn)]
        if frames and not is_transposed(eqn):
            yield advice.promotion(sources.cell_line(frames), narrow, wide)
