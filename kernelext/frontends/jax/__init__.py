"""The JAX front end: a cell becomes a jaxpr, with nothing executed."""

import functools
from collections.abc import Callable

from kernelext import progress
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.frontends.jax import graph, refs, sparse
from kernelext.frontends.jax.capture import capture
from kernelext.frontends.request import Request
from kernelext.model import Capture, Stage, Trace, saved
from kernelext.targets import table
from kernelext.targets.xla import sparse as operations
from kernelext.targets.xla.recipe import XlaRecipe


def trace(program: Program, request: Request) -> Trace:
    progress.step("Tracing")
    target = table.resolve(request.target, "jax")
    staged, findings = capture(program, request)
    sources = Sources(program)
    stage, abstract = graph.read(staged, sources)
    inputs = tuple(node.name for node in stage.terminals if node.op == "input")
    findings += tuple(dict.fromkeys(operations.densified(operations.equations(abstract))))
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
    )
    return Trace(seen, XlaRecipe(abstract, target))
