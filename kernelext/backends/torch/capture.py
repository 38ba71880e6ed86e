"""This module captures a cell's graphs, and runs no more of the cell than graph breaks demand."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from kernelext.backends.torch import dynamo, gradients, hooks
from kernelext.backends.torch.executable import Executable, Runner
from kernelext.backends.torch.graphs import Graphs, frames_of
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


class Observer(Runner, Protocol):
    def finish(self, outputs: dict[str, Any]) -> None:
        """Receive the cell's outputs, by label."""


class _Finished(BaseException):
    """The last graph is captured. This isn't an Exception, so nothing on the way catches it."""


class _Inspection(Executable):
    """This executable stops the cell as soon as it has the graphs that are needed."""

    transforms = False  # if so, the first graph is kept as `whole` and nothing runs
    whole: tuple[Any, ...] = ()  # that graph and its inputs, if the cell has no other
    last: Graph | None = None  # the graph that ends the cell, if it didn't have to run

    def compile_graph(self, module: Any, examples: list[Any]) -> Callable[..., Any]:
        is_last = self.watch.is_last(module)
        if self.transforms:
            self.whole = (module, examples) if is_last else ()
        elif is_last and self.graphs and not self.runner:
            traced = self.read(module, examples)
            self.last = self.graphs.place(traced, examples, self.watch.callers())
        else:
            return super().compile_graph(module, examples)
        raise _Finished


def capture(
    program: Program, request: Request, sources: Sources, observer: Observer | None = None
) -> tuple[Graphs, list[Finding]]:
    """Trace the cell and leave the notebook as it was. With an observer, all of the cell runs."""
    reach = Reach.of(program)
    function = program.for_inspection(request.returns, reach.helpers_use)
    findings: list[Finding] = []
    # Without a GPU, Dynamo wouldn't recognise a Triton kernel.
    with_triton = {"has_triton": lambda **_: "triton" in sys.modules}

    with untouched(reach) as snapshot, gradients.prepared(reach, request) as labels:
        watch = dynamo.Watch(function.__code__, on_converted=snapshot.save_values)
        graphs = Graphs(sources, reach, labels, request.grad)
        executable = _Inspection(function, graphs, observer)
        executable.transforms = bool(request.transforms) and not request.grad
        transformation = executable.transforms and Transformation(Reach.of(program), request)
        try:
            with executable.active(watch, sources), hooks.TRITON_WITHOUT_GPU.replacing(with_triton):
                outputs = executable(*program.arguments(function))
            if observer and not transformation:
                observer.finish(outputs)
        except _Finished:
            pass
        except Exception as error:
            abstract = any(tensor.is_meta for tensor in reach.values("torch"))
            if not (abstract and re.search(r"meta tensor|Meta' backend|meta function", str(error))):
                raise
            message = "The trace ends here: this needs a value, and a meta tensor has none."
            findings.append(Finding("incomplete", program.line_of(error), message))
        for graph in graphs.found:
            if graph.written and graph.package.traced_on != "cuda" and graph is not executable.last:
                lines = cell_lines([sources.origins[min(graph.written)]])
                findings.append(Finding("approximate", next(iter(lines), None), _NOT_RUN))
        if transformation and not findings:
            _require_one_graph(executable.breaks, bool(executable.whole), program)
            if observer:
                snapshot.save_values()
            _transformed(transformation, executable.whole, graphs, observer)

    if request.grad and graphs.found and not any(graph.backward for graph in graphs.found):
        raise UsageError(gradients.NO_GRADIENT)
    if not (graphs.found or findings or executable.breaks):
        findings.append(no_operations(program, reach))
    return graphs, list(dict.fromkeys([*executable.findings, *findings]))


def no_operations(program: Program, reach: Reach) -> Finding:
    """Return the finding for a cell with no graph, or raise if it has no tensors at all."""
    if not reach.arrays["torch"]:
        raise no_arrays(program)
    return Finding("no_outputs", program.body[-1].lineno, "The cell does no tensor operation.")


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
    whole: tuple[Any, ...],
    graphs: Graphs,
    observer: Observer | None,
) -> None:
    try:
        module, inputs, labels = transformation.apply(*whole)
    except Refused as refusal:
        line = refusal.node and graphs.sources.cell_line(frames_of(refusal.node))
        raise at_line(line, f"torch.func can't transform this. {refusal}") from refusal
    with torch.no_grad():  # the graph holds its own derivatives
        traced = graphs.read(module, inputs)
        graph = graphs.place(traced, inputs, ())
        graph.outputs = tuple(labels)
        if observer:
            observer.compiled(traced, inputs)
            eager = functools.partial(traced.run, graph, inputs, lambda frames: None)
            outputs = observer.run(traced, graph, inputs, eager)
            observer.finish(dict(zip(labels, outputs, strict=True)))
