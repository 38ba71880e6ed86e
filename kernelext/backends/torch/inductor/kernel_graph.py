"""This module makes a graph of Inductor's buffers, grouped by the kernel that computes them."""

import collections
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import provenance, tags, traffic
from kernelext.model import Edge, Kernel, Node, Stage, Value


class KernelGraph:
    def __init__(self, positions: dict[str, int]) -> None:
        self._positions = positions
        self._nodes: list[Node] = []
        self._terminals: list[Node] = []
        self._buffers: dict[str, Edge] = {}
        self._launched: collections.Counter[str] = collections.Counter()

    def add(self, kernel: Kernel, leaves: list[Any], ops: list[tuple[str, ...]]) -> None:
        """Add one launch, given its scheduler nodes and the operations of each."""
        self._launched[kernel.name] += 1
        count = self._launched[kernel.name]
        group = (kernel.name if count == 1 else f"{kernel.name} #{count}",)
        for leaf, names in zip(leaves, ops, strict=True):
            reads = sorted({read.name for read in traffic.accesses(leaf, "reads")})
            inputs = tuple(self._edge(name) for name in reads)
            outputs = [buffer.get_name() for buffer in traffic.results(leaf.node)]
            outputs = outputs or sorted(leaf.get_buffer_names())
            own = [t for n in traffic.loop_nodes(leaf) for t in provenance.of_loop_node(n)]
            node = Node(
                self._next_id(),
                ", ".join(names) or "copy",
                outputs[0],
                inputs,
                tuple(map(_value, outputs)),
                group,
                tags.unplaced([*provenance.of_step(leaf), *own]),
                details=(("kernel", kernel.name),),
            )
            self._nodes.append(node)
            self._buffers |= {name: Edge(node.id, index) for index, name in enumerate(outputs)}

    def stage(self, outputs: list[str]) -> Stage:
        for name in dict.fromkeys(outputs):
            if name in self._buffers:
                self._terminal("output", name, (self._buffers[name],))
        return Stage("", "text", "", {}, tuple(self._nodes), tuple(self._terminals))

    def _next_id(self) -> int:
        return len(self._nodes) + len(self._terminals)

    def _terminal(self, kind: str, name: str, edges: tuple[Edge, ...], details: Any = ()) -> Edge:
        node = Node(self._next_id(), kind, name, edges, (_value(name),), details=details)
        self._terminals.append(node)
        return Edge(node.id, 0)

    def _edge(self, name: str) -> Edge:
        if name not in self._buffers:
            buffer = hooks.V.graph.try_get_buffer(name)
            # Kernels that fill slices of a buffer, as for `cat`, have written it between them.
            inputs = getattr(buffer, "inputs", ())
            parts = [part.get_name() for part in inputs if hasattr(part, "get_name")]
            edges = tuple(self._buffers[part] for part in parts if part in self._buffers)
            position = self._positions.get(name)
            details = () if position is None else (("position", str(position)),)
            kind = (
                "input"
                if name in hooks.V.graph.graph_inputs
                else "argument"
                if edges
                else "constant"
            )
            self._buffers[name] = self._terminal(kind, name, edges, details)
        return self._buffers[name]


def _value(name: str) -> Value:
    buffer = hooks.V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return Value((), "none")
    shape = tuple(int(size) if str(size).isdigit() else str(size) for size in buffer.get_size())
    return Value(shape, str(buffer.get_dtype()).removeprefix("torch."))
