"""The JAX front end: a cell becomes a jaxpr, with nothing executed."""

from kernelext import progress
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.frontends.jax import graph
from kernelext.frontends.jax.capture import capture
from kernelext.frontends.request import Request
from kernelext.model import Capture, Trace
from kernelext.targets import table
from kernelext.targets.xla.recipe import XlaRecipe


def trace(program: Program, request: Request) -> Trace:
    progress.step("Tracing")
    target = table.resolve(request.target, "jax")
    staged, findings = capture(program, request)
    sources = Sources(program)
    stage, abstract = graph.read(staged, sources)
    inputs = tuple(found.label for found in staged.inputs)
    seen = Capture(
        "jax", inputs, sources.shown(), tuple(sources.origins), stage, findings, table.names("jax")
    )
    return Trace(seen, XlaRecipe(abstract, target))
