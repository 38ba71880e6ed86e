"""Captures a cell's graphs with Dynamo, running no more of it than graph breaks demand."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import untouched
from kernelext.cell.sources import Frame, Sources
from kernelext.errors import UsageError
from kernelext.frontends.request import Request
from kernelext.frontends.torch import dynamo, gradients, privacy
from kernelext.model import Finding, Origin
from kernelext.model.source import cell_lines
from kernelext.targets.inductor import listing, tags, wire
from kernelext.targets.inductor.package import package
from kernelext.targets.inductor.recipe import Graph
from kernelext.targets.triton import written

_NOT_RUN = (
    "This Triton kernel can't run here, so a later branch on its results may go the other way."
)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Captured:
    graphs: list[Graph]
    inputs: tuple[str, ...]
    findings: tuple[Finding, ...]


class _Finished(BaseException):
    """The last graph is captured. Not an Exception, so that nothing on the way catches it."""


def capture(program: Program, request: Request, sources: Sources) -> Captured:
    reach = Reach.of(program)
    function = program.for_inspection(request.returns, reach.helpers_use)
    graphs: list[Graph] = []
    inputs: dict[str, None] = {}
    findings: list[Finding] = []

    with untouched(reach) as snapshot, gradients.prepared(reach, request) as labels:
        watch = dynamo.Watch(function.__code__, on_converted=snapshot.save_values)

        def backend(module: Any, arguments: list[Any]) -> Callable[..., Any]:
            frames = {node: _frames(node) for node in tags.operations(module)}
            graph = _read(module, arguments, labels, frames, watch.callers(), sources)
            read = wire.all_inputs(module, arguments).values()
            inputs.update({labels[id(tensor)]: None for tensor in read if id(tensor) in labels})
            graph.backward = request.grad and graph.differentiable
            graphs.append(graph)
            if watch.is_last(module):
                raise _Finished
            if graph.written and graph.package.traced_on != "cuda":
                launch = sources.origins[min(graph.written)]
                findings.append(
                    Finding("approximate", next(iter(cell_lines([launch])), None), _NOT_RUN)
                )
            code = watch.converting
            return _Eager(module, graph, lambda n: watch.blame(frames.get(n, ()), code)).__call__

        compiled = dynamo.compiled(function, backend=privacy.private_backend, dynamic=False)
        try:
            with privacy.privately(watch, backend):
                compiled(*program.arguments(function))
        except _Finished:
            pass
        except Exception as error:
            watch.correct(error)
            abstract = any(found.value.is_meta for found in reach.arrays["torch"].values())
            if not (abstract and re.search(r"meta tensor|Meta' backend|meta function", str(error))):
                raise
            message = "The trace ends here: this needs a value, and a meta tensor has none."
            findings.append(Finding("incomplete", program.line_of(error), message))

    findings[:0] = watch.findings(sources)
    if not graphs and not findings:
        if not reach.arrays["torch"]:
            raise no_arrays(program)
        line = program.body[-1].lineno
        findings.append(Finding("no_outputs", line, "The cell does no tensor operation."))
    elif request.grad and graphs and not any(graph.backward for graph in graphs):
        raise UsageError("--grad: no floating-point output depends on an input that it could use.")
    return Captured(graphs, tuple(inputs), tuple(findings))


def _frames(node: Any) -> list[Frame]:
    return [(name, int(line)) for name, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def _read(
    module: Any,
    arguments: list[Any],
    labels: dict[int, str],
    frames: dict[Any, list[Frame]],
    callers: tuple[Frame, ...],
    sources: Sources,
) -> Graph:
    origins: list[Origin] = []
    groups: list[tuple[str, ...]] = []
    launches = {}
    for node, own in frames.items():
        tags.assign(node, [len(origins)])
        origins.append(sources.origin(sources.places([*callers, *own])))
        groups.append(_module_path(node))
        if written.is_launch(node):
            launches[origins[-1].id] = [
                (text, sources.origin(sources.places([*callers, *own, (filename, line)])))
                for text, filename, line in written.source_lines(node)
            ]
    inputs = wire.all_inputs(module, arguments)
    # A value that crosses a graph break has only Dynamo's name for it: `l_y_` is `y`.
    names = [labels.get(id(x)) or re.sub(r"^[lg]_+|_$", "", n.name) for n, x in inputs.items()]
    outputs = listing.values(module.graph.output_node())
    return Graph(
        origins=tuple(origins),
        groups=tuple(groups),
        inputs=tuple(names),
        fx=listing.read(module, listing.positions(inputs)),
        differentiable=any(getattr(value, "requires_grad", False) for value in outputs),
        package=package(module, arguments),
        written=launches,
    )


def _module_path(node: Any) -> tuple[str, ...]:
    """Each enclosing module, named as its parent names it: ("model", "h[0]", "attn")."""
    path, parent = [], ""
    for key, (source, _) in (node.meta.get("nn_module_stack") or {}).items():
        name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
        name = re.sub(r"\._modules\['(\w+)'\]", r".\1", name)
        name = re.sub(r"\.(\d+)\b", r"[\1]", name)
        call = re.search(r"@(\d+)$", key)  # Dynamo's mark for a module's further calls
        label = name.removeprefix(parent).lstrip(".") or name
        path.append(f"{label} #{int(call[1]) + 1}" if call else label)
        parent = name
    return tuple(path)


class _Eager(torch.fx.Interpreter):
    """Runs a graph uncompiled, so that the cell can go on past a graph break."""

    def __init__(self, module: Any, graph: Graph, on_error: Callable[[Any], None]) -> None:
        super().__init__(module)
        self.extra_traceback = False  # the user's exception keeps its own message
        self._captured, self._on_error = graph, on_error

    def __call__(self, *arguments: Any) -> Any:
        try:
            outputs = self.run(*arguments)
        finally:
            self.env.clear()
        # A cell that calls `backward()` itself has a backward graph without --grad.
        for output in pytree.tree_leaves(outputs) if self._captured.differentiable else ():
            if getattr(output, "grad_fn", None) is not None:
                output.grad_fn.register_prehook(self._notice_backward)
        return outputs

    def run_node(self, node: Any) -> Any:
        if written.is_launch(node) and self._captured.package.traced_on != "cuda":
            return None  # only a GPU could run it; `capture` makes a finding of that
        try:
            return super().run_node(node)
        except Exception:
            self._on_error(node)
            raise

    def _notice_backward(self, _: Any) -> None:
        self._captured.backward = True
