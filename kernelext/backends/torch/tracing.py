"""The PyTorch front end: a cell becomes Dynamo's FX graphs."""

import functools

from kernelext.analysis import costs, saved
from kernelext.analysis.advice import on_kernels
from kernelext.backends.torch import advice
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Capture, Trace
from kernelext.support import progress
from kernelext.targets import table
from kernelext.worker import helper


def trace(program: Program, request: Request) -> Trace:
    target = table.resolve(request.target, "torch")
    if request.wants_kernels and target.kind != "tpu":
        # Before Dynamo is imported here: the helper's imports take as long as ours.
        helper.warm("kernelext.backends.torch.helper.generate:warm", target)
    progress.step("Tracing with Dynamo")
    from kernelext.backends.torch.capture import capture
    from kernelext.backends.torch.inductor.listing import is_view
    from kernelext.backends.torch.inductor.recipe import InductorRecipe, join

    sources = Sources(program)
    captured = capture(program, request, sources)
    fx = join("fx", captured.graphs, [graph.fx for graph in captured.graphs])
    holds_backward = any(graph.backward_tags for graph in captured.graphs)
    is_whole = all(finding.kind not in ("fallback", "graph_break") for finding in captured.findings)
    seen = Capture(
        "torch",
        captured.inputs,
        sources.shown(),
        tuple(sources.origins),
        fx,
        tuple(dict.fromkeys([*captured.findings, *advice.of(fx, captured.findings)])),
        table.names("torch"),
        derived={"saved": functools.partial(saved.within, fx, is_view)} if holds_backward else {},
        costs=lambda recipe: costs.of(recipe.whole(), captured.inputs, is_view, is_whole),
        advice=on_kernels,
    )
    return Trace(seen, InductorRecipe(captured.graphs, target))
