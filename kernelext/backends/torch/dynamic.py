"""This module makes the axes that `--dynamic` names symbolic, and tells where that failed."""

from collections.abc import Iterator

from kernelext.backends.torch import hooks
from kernelext.backends.torch.parts import Graph
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.model import Finding

_FIXED = (
    "Axis {} of `{}` is fixed at {}, so another size would compile again. torch.compile fixes a "
    "size of 0 or 1, a weight's sizes, and one that the code compares or matches with a fixed size."
)


def mark(reach: Reach, request: Request) -> dict[str, set[int]]:
    """Mark the axes, and return them by their tensors' labels. Use it inside a snapshot."""
    tensors = reach.arrays["torch"]
    chosen = request.symbolic(list(tensors.values()))
    for key, axes in chosen.items():
        hooks.maybe_mark_dynamic(tensors[key].value, sorted(axes))
    return {tensors[key].label: axes for key, axes in chosen.items()}


def fixed(marked: dict[str, set[int]], graphs: list[Graph]) -> Iterator[Finding]:
    for graph in graphs if marked else ():
        for node in (each for each in graph.fx.terminals if each.op == "input"):
            for axis in marked.get(label := graph.label(node), ()):
                if str(size := node.shapes[0][axis]).isdigit():
                    yield Finding("recompile", None, _FIXED.format(axis, label, size))
