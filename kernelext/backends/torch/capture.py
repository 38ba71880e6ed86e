"""Captures a cell's graphs with Dynamo, running no more of it than graph breaks demand."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kernelext.backends.torch import dynamo, gradients, output_labels, user_caches
from kernelext.backends.torch.graphs import Compiled, Graphs, frames_of
from kernelext.backends.torch.inductor.recipe import Graph
from kernelext.backends.torch.transforms import Refused, Transformation
from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.cell.sources import Sources
from kernelext.model import Finding
from kernelext.model.source import cell_lines
from kernelext.support.errors import UsageError, at_line

_NOT_RUN = (
    "This Triton kernel can't run here, so a later branch on its results may go the other way."
)
_ASKS_DEVICE = {"is_cuda", "is_cpu", "is_mps"}
_BRANCHES = "Your code asks where a tensor is, and took the branch for where it really is."


@dataclass(frozen=True)
class Captured:
    graphs: list[Graph]
    inputs: tuple[str, ...]
    findings: tuple[Finding, ...]


class Observer(Protocol):
    def compiled(self, traced: Compiled, examples: list[Any]) -> None:
        """Called from Dynamo's back end."""

    def run(
        self, traced: Compiled, graph: Graph, arguments: list[Any], run: Callable[[], Any]
    ) -> Any: ...

    def finish(self, outputs: dict[str, Any]) -> None: ...


class _Finished(BaseException):
    """The last graph is captured. Not an Exception, so that nothing on the way catches it."""


def capture(
    program: Program, request: Request, sources: Sources, observer: Observer | None = None
) -> Captured:
    """With an observer, all of the cell runs."""
    reach = Reach.of(program)
    function = program.for_inspection(request.returns, reach.helpers_use)
    findings: list[Finding] = []

    with untouched(reach) as snapshot, gradients.prepared(reach, request) as labels:
        watch = dynamo.Watch(function.__code__, on_converted=snapshot.save_values)
        recorded = Graphs(sources, reach, labels)
        functional = request.transforms and not request.grad
        transformation = Transformation(Reach.of(program), request) if functional else None
        whole: list[Any] = []  # Dynamo's one graph and its inputs, for the transformation

        def backend(module: Any, examples: list[Any]) -> Callable[..., Any]:
            if transformation:
                whole.extend((module, examples) if watch.is_last(module) else ())
                raise _Finished
            code, traced = watch.converting, recorded.read(module, examples, request.grad)
            if watch.is_last(module):
                traced.unplaced.outputs = output_labels.labels(module)
            if observer:
                observer.compiled(traced, examples)
            elif watch.is_last(module):
                recorded.place(traced, examples, watch.callers())
                raise _Finished

            def run(*arguments: Any) -> Any:
                graph = recorded.place(traced, list(arguments), watch.callers(running=code))
                if graph.written and graph.package.traced_on != "cuda":
                    lines = cell_lines([sources.origins[min(graph.written)]])
                    findings.append(Finding("approximate", next(iter(lines), None), _NOT_RUN))
                blame = functools.partial(watch.blame, function=code)
                eager = functools.partial(traced.run, graph, list(arguments), blame)
                return observer.run(traced, graph, list(arguments), eager) if observer else eager()

            return run

        compiled = dynamo.compiled(function, backend=user_caches.private_backend, dynamic=False)
        try:
            with user_caches.privately(watch, backend):
                outputs = compiled(*program.arguments(function))
            if observer and not transformation:
                observer.finish(outputs)
        except _Finished:
            pass
        except Exception as error:
            watch.correct(error)
            abstract = any(found.value.is_meta for found in reach.arrays["torch"].values())
            if not (abstract and re.search(r"meta tensor|Meta' backend|meta function", str(error))):
                raise
            message = "The trace ends here: this needs a value, and a meta tensor has none."
            findings.append(Finding("incomplete", program.line_of(error), message))
        if transformation and not findings:
            _require_one_graph(watch.findings(sources), bool(whole), program)
            if observer:
                snapshot.save_values()
            _transformed(transformation, whole, recorded, sources, observer)

    findings[:0] = watch.findings(sources)
    graphs = recorded.found
    if graphs and (reach.mentions & _ASKS_DEVICE or {"device", "type"} <= reach.mentions):
        graphs[0].caveats += ((_BRANCHES, ()),)
    if not graphs and not findings:
        if not reach.arrays["torch"]:
            raise no_arrays(program)
        line = program.body[-1].lineno
        findings.append(Finding("no_outputs", line, "The cell does no tensor operation."))
    elif request.grad and graphs and not any(graph.backward for graph in graphs):
        raise UsageError("--grad: no floating-point output depends on an input that it could use.")
    return Captured(graphs, tuple(recorded.inputs), tuple(dict.fromkeys(findings)))


def _require_one_graph(breaks: list[Finding], has_graph: bool, program: Program) -> None:
    for finding in breaks:
        raise at_line(
            finding.line,
            f"torch.func needs the cell to be one graph, and it breaks here. {finding.message}",
        )
    if not has_graph:
        raise at_line(program.body[-1].lineno, "the cell has no tensor operation to transform.")


def _transformed(
    transformation: Transformation,
    whole: list[Any],
    recorded: Graphs,
    sources: Sources,
    observer: Observer | None,
) -> None:
    try:
        module, inputs, labels = transformation.apply(*whole)
    except Refused as refusal:
        line = refusal.node and sources.cell_line(frames_of(refusal.node))
        raise at_line(line, f"torch.func can't transform this. {refusal}") from refusal
    with torch.no_grad():  # the graph holds its own derivatives
        traced = recorded.read(module, inputs, False)
        graph = recorded.place(traced, inputs, ())
        graph.outputs = tuple(labels)
        if observer:
            observer.compiled(traced, inputs)
            eager = functools.partial(traced.run, graph, inputs, lambda frames: None)
            outputs = observer.run(traced, graph, inputs, eager)
            observer.finish(dict(zip(labels, outputs, strict=True)))
