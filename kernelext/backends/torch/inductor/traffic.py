"""This module counts a kernel's FLOPs and the bytes that it moves, from the scheduler's nodes."""

import collections
import math
from typing import Any

from kernelext.backends.torch import costs as costs
from kernelext.backends.torch import hooks


def traffic(nodes: list[Any]) -> tuple[int, int]:
    """Return the bytes that a kernel reads and writes. What it writes and reads back is written."""
    made = {name for node in nodes for name in node.get_buffer_names()}
    touched: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for node in nodes:
        for kind in ("reads", "writes"):
            for access in accesses(node, kind):
                touched[kind][access.name] += _bytes(access)
    graph = hooks.V.graph
    gone = graph.removed_buffers - set(graph.inplaced_to_remove)
    read = sum(min(n, _size(name)) for name, n in touched["reads"].items() if name not in made)
    written = sum(min(n, _size(name)) for name, n in touched["writes"].items() if name not in gone)
    if isinstance(nodes[0].node, hooks.ExternKernel) and not written:
        written = sum(_size(output.get_name()) for output in results(nodes[0].node))
    return read, written


def flops(nodes: list[Any]) -> int | None:
    def count(node: Any) -> int | None:
        if isinstance(node.node, hooks.ExternKernel):
            return costs.flops(node.node.fx_node)
        sizes = (size for group in node.get_ranges() for size in group) if loop_nodes(node) else ()
        return costs.of_loop(loop_nodes(node), math.prod(map(_hint, sizes)))

    counts = list(map(count, nodes))
    return None if None in counts else sum(filter(None, counts))


def accesses(node: Any, kind: str) -> set[Any]:
    """Return a node's "reads" or "writes", without the dependencies that only order two kernels."""
    return {each for each in getattr(node.read_writes, kind) if not isinstance(each, hooks.WeakDep)}


def loop_nodes(node: Any) -> list[Any]:
    body = getattr(node, "_body", None)
    return list(body.get_nodes()) if body else []


def results(call: Any) -> list[Any]:
    return [
        o for o in hooks.tree_leaves(getattr(call, "outputs", [])) if isinstance(o, hooks.Buffer)
    ]


def _bytes(access: Any) -> int:
    if not hasattr(access, "size"):
        return _size(access.name)
    used = access.index.free_symbols
    count = 1
    for variable, size in zip(access.var_names, access.size, strict=True):
        count *= _hint(size) if variable in used or access.is_indirect() else 1
    return count * int(hooks.V.graph.get_dtype(access.name).itemsize)


def _size(name: str) -> int:
    buffer = hooks.V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    return _hint(buffer.get_numel()) * int(buffer.get_dtype().itemsize)


def _hint(size: Any) -> int:
    return int(hooks.V.graph.sizevars.optimization_hint(size))
