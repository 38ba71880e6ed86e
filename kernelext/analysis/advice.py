"""This module makes findings about what may be slow in a graph, whichever framework made it."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelext.analysis.launches import launches
from kernelext.analysis.saved import described
from kernelext.model import Edge, Finding, Kernel, Origin, Stage
from kernelext.model.saved import Saved
from kernelext.support.errors import Unavailable
from kernelext.support.wording import quantity

LARGE_CONSTANT = 2**20  # bytes
LARGE_INTERMEDIATE = 2**24  # bytes, which is more than most caches hold
_MOST_INTERMEDIATES = 3
_RENAMES = {"bitcast", "get-tuple-element"}


def _sized(value: Saved) -> str:
    shape = ", ".join(map(str, value.shape))
    return f"{value.dtype}[{shape}] array of {quantity(value.nbytes or 0, 'B')}"


def host_sync(origins: Iterable[Origin], what: str) -> Finding:
    message = (
        f"On a GPU, {what} makes Python wait for all the work before it, and the GPU then idles "
        "until Python sends more. Keep it out of the step, or do it less often."
    )
    return Finding.about("host_sync", origins, message)


def promotion(origins: Iterable[Origin], narrow: str, wide: str) -> Finding:
    message = (
        f"This mixes {narrow} with {wide}, so its result and what follows are {wide}. "
        f"If that isn't meant, cast the {wide} operand."
    )
    return Finding.about("promotion", origins, message)


def large_constants(stage: Stage) -> Iterator[Finding]:
    constants = {n.id: described(n, 0, ()) for n in stage.terminals if n.op == "constant"}
    for at, value in constants.items():
        if (value.nbytes or 0) >= LARGE_CONSTANT:
            users = (n for n in stage.nodes if n.id > at and Edge(at, 0) in n.inputs)
            yield Finding.about(
                "large_constant",
                (origin for user in users for origin in user.origins),
                f"A {_sized(value)} is baked into the program, which slows compiling and is copied "
                "with it. Pass it in as an argument, or compute it with the framework's own calls.",
            )


def on_kernels(kernels: Sequence[Kernel], graph: Callable[[], Stage]) -> Iterator[Finding]:
    """Yield findings about generated kernels. Their graph is computed only if it is needed."""
    if any((kernel.bytes_written or 0) >= LARGE_INTERMEDIATE for kernel in kernels):
        with contextlib.suppress(Unavailable):  # there is no graph if only library calls are known
            yield from _intermediates(graph(), kernels)


def _intermediates(graph: Stage, kernels: Sequence[Kernel]) -> Iterator[Finding]:
    """Report the largest arrays that one kernel writes and only one other kernel reads."""
    launch = launches(graph, kernels).get
    nodes = {node.id: node for node in (*graph.nodes, *graph.terminals)}
    readers = collections.defaultdict(set)
    for node in (node for node in nodes.values() if node.op not in _RENAMES):
        for edge in node.inputs:
            while nodes[edge.node].op in _RENAMES and nodes[edge.node].inputs:
                edge = nodes[edge.node].inputs[0]
            if launch(edge.node) not in (None, launch(node.id)):
                readers[edge].add(launch(node.id))
    once = [
        described(nodes[at], output, nodes[at].origins)
        for (at, output), who in readers.items()
        if len(who) == 1 and None not in who and output < len(nodes[at].outputs)
    ]
    largest = sorted(once, key=lambda value: -(value.nbytes or 0))
    by_line = {value.lines[-1:]: value for value in largest[::-1]}
    for value in sorted(by_line.values(), key=largest.index)[:_MOST_INTERMEDIATES]:
        if (value.nbytes or 0) >= LARGE_INTERMEDIATE:
            yield Finding.about(
                "intermediate",
                sorted(value.origins, key=lambda origin: -origin.id),  # a fusion's last writes it
                f"A {_sized(value)} is written to memory only for one kernel to read it. "
                "A fused operator, or working in blocks, would save that traffic.",
            )
