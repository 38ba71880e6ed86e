"""This module makes a graph of Inductor's buffers, grouped by the kernel that computes them."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelext.analysis import reasons
from kernelext.analysis.boundaries import Handover
from kernelext.analysis.launches import ROW
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import fusion, provenance, tags, traffic
from kernelext.backends.torch.parts import Flow, Written
from kernelext.model import Edge, Kernel, Node, Stage, Value

_BODIES = (
    "true_subgraph",
    "false_subgraph",
    "branches",
    "cond_subgraph",
    "body_subgraph",
    "subgraph",
)


class _Write(NamedTuple):
    written: Written
    leaf: Any
    launch: int


class KernelGraph:
    def __init__(self, positions: dict[str, int]) -> None:
        self._positions = positions
        self._nodes: list[Node] = []
        self._terminals: list[Node] = []
        self._buffers: dict[str, Edge] = {}
        self._launched: collections.Counter[str] = collections.Counter()
        self._launches: list[tuple[Kernel, range]] = []  # with the places of its nodes
        self._writes: dict[str, _Write] = {}
        self._flow = Flow()

    def add(self, kernel: Kernel, leaves: list[Any], ops: list[tuple[str, ...]]) -> None:
        """Add one launch, given its scheduler nodes and the operations of each."""
        self._launched[kernel.name] += 1
        count = self._launched[kernel.name]
        group = (kernel.name if count == 1 else f"{kernel.name} #{count}",)
        self._launches.append((kernel, range(len(self._nodes), len(self._nodes) + len(leaves))))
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
            if not getattr(getattr(leaf.node, "op_overload", None), "is_view", False):
                self._follow(node, leaf, reads, outputs)

    def pass_through(self, leaf: Any) -> None:
        """Add a wait for a collective, which launches nothing but gives its buffers new names."""
        real = hooks.V.graph.scheduler.mutation_real_name
        reads = {
            real.get(each.name, each.name): each.name for each in traffic.accesses(leaf, "reads")
        }
        for name in leaf.get_buffer_names():
            if read := reads.get(real.get(name)):
                self._buffers[name] = self._edge(read)
                self._writes |= {name: self._writes[read]} if read in self._writes else {}

    def stage(self, outputs: list[str], kernels: list[Kernel]) -> Stage:
        """Return the graph, where each launch's nodes have the index of its row in `kernels`."""
        for name in dict.fromkeys(outputs):
            if name in self._buffers:
                self._terminal("output", name, (self._buffers[name],))
        rows = collections.defaultdict(list)
        for row, kernel in enumerate(kernels):
            rows[_identity(kernel)].append(row)
        nodes = list(self._nodes)
        for kernel, places in self._launches:
            if left := rows[_identity(kernel)]:  # a view has no row
                row = left.pop(0) if kernel.language == "library" else left[0]
                for at in places:
                    details = (*nodes[at].details, (ROW, str(row)))
                    nodes[at] = dataclasses.replace(nodes[at], details=details)
        return Stage("", "text", "", {}, tuple(nodes), tuple(self._terminals))

    def flow(self, graph: Any, returned: list[str]) -> Flow:
        """Return what passes between launches. `returned` has the ATen names of the outputs."""
        for name, output in zip(returned, graph.graph_outputs, strict=False):
            if isinstance(output, hooks.IRNode) and output.has_tensor_output():
                parts = dict(self._parts(graph, output.get_name()))
                self._flow.outputs[name] = [
                    self._writes[part].written if part in self._writes else part for part in parts
                ]
        real = graph.scheduler.mutation_real_name
        for name, write in self._writes.items():
            if real.get(name) in graph.graph_inputs:
                self._flow.updates[real[name]] = write.written
        return self._flow

    def _follow(self, node: Node, leaf: Any, reads: list[str], outputs: list[str]) -> None:
        """Note what a node takes from other launches and from the inputs, and what it fills."""
        launch = len(self._launches) - 1
        for name in reads:
            for part, edge in self._parts(hooks.V.graph, name):
                if not (write := self._writes.get(part)):
                    self._flow.readers.setdefault(part, []).append(node.id)
                elif write.launch != launch:
                    reason, quote, is_certain = (
                        (edge, None, True) if edge else self._why(write, leaf, name)
                    )
                    writer, output, nbytes = write.written
                    handover = Handover(writer, output, node.id, nbytes, reason, quote, is_certain)
                    self._flow.handovers.append(handover)
        for at, name in enumerate(dict.fromkeys([*outputs, *sorted(leaf.get_buffer_names())])):
            self._writes[name] = _Write(Written(node.id, at, _nbytes(name)), leaf, launch)

    def _why(self, write: _Write, leaf: Any, name: str) -> tuple[str, str | None, bool]:
        """Return the reason, the quote, and whether that reason outranks any other."""
        first, second = self._launches[write.launch][0], self._launches[-1][0]
        ends = (first.name, fusion.kind(write.leaf)), (second.name, fusion.kind(leaf))
        quote = fusion.quote(write.leaf, leaf)
        if reason := reasons.closed(*ends):
            return reason, quote, True
        others = (self._launches[at][0] for at in range(write.launch + 1, len(self._launches) - 1))
        if first.language == second.language == "cpp":
            # One C++ function holds any number of loops, fused or not.
            reason = reasons.CPP_ENDS if any(k.language == "library" for k in others) else None
        else:
            reason = fusion.obstacle(write.leaf, leaf, name)
        reason = reason or (reasons.QUOTED if quote else reasons.UNKNOWN).format("Inductor")
        return reason, quote, False

    def _parts(self, graph: Any, name: str, edge: str = "") -> Iterator[tuple[str, str]]:
        """Yield the buffers and inputs whose memory this is. A `cat` or a view has no writer.

        Each comes with a reason if it is on the other side of a loop's or a branch's edge.
        """
        buffer: Any = None if name in self._writes else graph.try_get_buffer(name)
        is_view = getattr(getattr(buffer, "op_overload", None), "is_view", False)
        if name in graph.graph_inputs and hasattr(graph, "parent"):
            caller = next(op for op in graph.parent.operations if graph in _bodies(op))
            reason = reasons.INTO_LOOP if _is_loop(caller) else reasons.BRANCH
            given = zip(reversed(graph.graph_inputs), reversed(_operands(caller)), strict=False)
            found = [(graph.parent, each, reason) for own, each in given if own == name]
        elif isinstance(buffer, hooks.MultiOutput) and _bodies(caller := buffer.inputs[0]):
            reason = reasons.OUT_OF_LOOP if _is_loop(caller) else reasons.BRANCH
            bodies = _bodies(caller)[-1:] if _is_loop(caller) else _bodies(caller)
            found = [(body, body.graph_outputs[buffer.indices[0][1]], reason) for body in bodies]
        elif isinstance(buffer, hooks.ConcatKernel | hooks.MultiOutput) or is_view:
            found = [(graph, each, edge) for each in buffer.inputs]
        else:
            found = []
            yield name, edge
        for owner, each, reason in found:
            if isinstance(each, hooks.IRNode) and not isinstance(each, hooks.ShapeAsConstantBuffer):
                yield from self._parts(owner, each.get_name(), reason)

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


def _bodies(operation: Any) -> list[Any]:
    """Return the graphs of an operation's branches, or of a loop's condition and body."""
    held = (getattr(operation, name, None) for name in _BODIES)
    return [each.graph for each in hooks.tree_leaves(list(held)) if hasattr(each, "graph")]


def _is_loop(operation: Any) -> bool:
    return hasattr(operation, "carried_inputs")


def _operands(operation: Any) -> list[Any]:
    if _is_loop(operation):
        return [*operation.carried_inputs, *operation.additional_inputs]
    return list(getattr(operation, "operands", None) or operation.inputs)


def _identity(kernel: Kernel) -> object:
    """A generated kernel has one row for all its launches, and a library call has one for each."""
    return kernel.name, kernel.origins if kernel.language == "library" else kernel.text


def _nbytes(name: str) -> int | None:
    """Return a buffer's size in this trace, unless that depends on data."""
    graph = hooks.V.graph
    buffer = graph.try_get_buffer(graph.scheduler.mutation_real_name.get(name, name))
    if buffer is None or not buffer.has_tensor_output():
        return None
    count = buffer.get_numel()
    if not isinstance(count, int):
        count = count.xreplace(graph.sizevars.shape_env.backed_var_to_val)
    is_known = isinstance(count, int) or count.is_number
    return int(count) * buffer.get_dtype().itemsize if is_known else None


def _value(name: str) -> Value:
    buffer = hooks.V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return Value((), "none")
    shape = tuple(int(size) if str(size).isdigit() else str(size) for size in buffer.get_size())
    return Value(shape, str(buffer.get_dtype()).removeprefix("torch."))
