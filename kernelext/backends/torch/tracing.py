"""This module makes a `Trace` of a PyTorch cell."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kernelext.analysis import costs, estimate
from kernelext.analysis.advice import on_kernels
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Capture, Trace
from kernelext.model.costs import Costs
from kernelext.model.estimate import Estimate
from kernelext.support import progress
from kernelext.targets import table
from kernelext.worker import helper

if TYPE_CHECKING:
    from kernelext.backends.torch.inductor.recipe import InductorRecipe
    from kernelext.backends.torch.parts import Tracing


def trace(program: Program, request: Request) -> Trace:
    targets = [table.resolve(name, "torch") for name in (request.target, *request.beside)]
    if request.wants_kernels and targets[0].kind != "tpu" and not request.eager:
        # The helper process's imports take as long as Dynamo's here, so the two overlap.
        helper.warm("kernelext.backends.torch.helper.generate:warm", targets[0])
    from kernelext.backends.torch import capture

    sources, inputs = Sources(program), dict[str, None]()
    tracings: list[Tracing] = []
    for target in (table.TARGETS["cpu"] if each.kind == "tpu" else each for each in targets):
        if any(t.target.kind == target.kind and not t.differences(target) for t in tracings):
            continue
        again = f" for {target.name}" * bool(tracings)
        progress.step(f"Running eagerly{again}" if request.eager else f"Tracing with Dynamo{again}")
        run = capture.Capture(program, request, target, sources)
        with printing(not tracings):
            tracings.append(run.run())
        inputs |= run.timeline.inputs
    dropped = () if request.eager else program.dropped_updates(inputs, request.returns, True)
    return of_tracings(tracings, targets[0], sources, inputs, True, dropped)


def printing(is_shown: bool) -> contextlib.AbstractContextManager[object]:
    """Hide the prints of a cell that has already run for another target."""
    return contextlib.nullcontext() if is_shown else contextlib.redirect_stdout(io.StringIO())


def of_tracings(
    tracings: "list[Tracing]",
    target: table.Target,
    sources: Sources,
    labels: Iterable[str],
    lists_eager_work: bool,
    dropped: Sequence[str] = (),
) -> Trace:
    from kernelext.backends.torch import plan
    from kernelext.backends.torch.inductor.listing import reuses_memory
    from kernelext.backends.torch.inductor.recipe import InductorRecipe

    def gaps(recipe: "InductorRecipe") -> list[str]:
        kinds = {finding.kind for finding in recipe.findings}
        unlisted = not lists_eager_work and bool(kinds & {"fallback", "graph_break"})
        left_out = ["what ran eagerly"] * unlisted
        return left_out + ["what the trace doesn't reach"] * ("incomplete" in kinds)

    def count(recipe: "InductorRecipe") -> Costs:
        return costs.of(recipe.whole(), inputs, reuses_memory, gaps(recipe))

    def estimated(trace: Trace, recipe: "InductorRecipe") -> Estimate:
        rows = len(trace.kernels)
        return estimate.of(plan.of(recipe, [*gaps(recipe), *dropped]), recipe.target, rows)

    inputs, recipe = tuple(labels), InductorRecipe(tracings, target)
    seen = Capture(
        "torch",
        inputs,
        sources.shown(),
        tuple(sources.origins),
        recipe.first_stage,
        sources.findings,
        table.names("torch"),
        advice=on_kernels,
        costs=count,
        estimate=estimated,
        lists_eager_work=lists_eager_work,
    )
    return Trace(seen, recipe)
