"""This module makes a `Trace` of a PyTorch cell."""

import functools
from typing import TYPE_CHECKING

from kernelext.analysis import costs, saved
from kernelext.analysis.advice import on_kernels
from kernelext.backends.torch import advice
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Capture, Finding, Trace
from kernelext.support import progress
from kernelext.targets import table
from kernelext.worker import helper

if TYPE_CHECKING:
    from kernelext.backends.torch.graphs import Graphs


def trace(program: Program, request: Request) -> Trace:
    target = table.resolve(request.target, "torch")
    if request.wants_kernels and target.kind != "tpu":
        # The helper process's imports take as long as Dynamo's here, so the two overlap.
        helper.warm("kernelext.backends.torch.helper.generate:warm", target)
    progress.step("Tracing with Dynamo")
    from kernelext.backends.torch.capture import capture

    return of_graphs(*capture(program, request, Sources(program)), target)


def of_graphs(graphs: "Graphs", findings: list[Finding], target: table.Target) -> Trace:
    """Make the trace of the graphs that an Executable has recorded."""
    from kernelext.backends.torch.inductor.listing import is_view
    from kernelext.backends.torch.inductor.recipe import InductorRecipe, join

    found, inputs = graphs.found, tuple(graphs.inputs)
    fx = join("fx", found, [graph.fx for graph in found])
    holds_backward = any(graph.backward_tags for graph in found)
    is_whole = all(finding.kind not in ("fallback", "graph_break") for finding in findings)
    seen = Capture(
        "torch",
        inputs,
        graphs.sources.shown(),
        tuple(graphs.sources.origins),
        fx,
        tuple(dict.fromkeys([*findings, *advice.of(fx, findings)])),
        table.names("torch"),
        derived={"saved": functools.partial(saved.within, fx, is_view)} if holds_backward else {},
        advice=on_kernels,
        costs=lambda recipe: costs.of(recipe.whole(), inputs, is_view, is_whole),
    )
    return Trace(seen, InductorRecipe(found, target))
