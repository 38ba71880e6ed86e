"""This module finds work that a PyTorch cell does eagerly and that its compiled form leaves out."""

import math
from collections.abc import Iterator

from kernelext.features.bench.subject import NEGLIGIBLE, UNUSED
from kernelext.model import Finding, Node, Trace
from kernelext.model.source import innermost_line


def unused(trace: Trace) -> Iterator[Finding]:
    """Yield a finding if much of Dynamo's graph leads to no output, and has no ATen operation."""
    graph = trace.stages["fx"]
    lowered = {origin.id for node in trace.stages["aten"].nodes for origin in node.origins}
    needed = {edge.node for node in graph.terminals for edge in node.inputs}
    dropped = []
    for node in reversed(graph.nodes):
        if node.id in needed or any(origin.id in lowered for origin in node.origins):
            needed.update(edge.node for edge in node.inputs)
        else:
            dropped.append(node)
    if sum(map(_elements, dropped)) > NEGLIGIBLE * sum(map(_elements, graph.nodes)):
        line = innermost_line(max(dropped, key=_elements).origins)
        yield Finding("no_outputs", line, UNUSED.format("Inductor"))


def _elements(node: Node) -> int:
    shapes = node.present_shapes or node.shapes
    return sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)
