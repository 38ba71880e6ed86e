"""The PyTorch front end: a cell becomes Dynamo's FX graphs."""

from kernelext import progress
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.frontends.request import Request
from kernelext.model import Trace
from kernelext.targets import table
from kernelext.worker import helper


def trace(program: Program, request: Request) -> Trace:
    target = table.resolve(request.target, "torch")
    if request.wants_kernels:
        # Before Dynamo is imported here: the helper's imports take as long as ours.
        helper.warm("kernelext.targets.inductor.generate:warm")
    progress.step("Tracing with Dynamo")
    from kernelext.frontends.torch.capture import capture
    from kernelext.targets.inductor.recipe import InductorRecipe, join

    sources = Sources(program)
    captured = capture(program, request, sources)
    return Trace(
        framework="torch",
        target=target.name,
        inputs=captured.inputs,
        sources=sources.shown(),
        origins=tuple(sources.origins),
        graph=join("fx", captured.graphs, [graph.fx for graph in captured.graphs]),
        findings=captured.findings,
        recipe=InductorRecipe(captured.graphs, target),
    )
