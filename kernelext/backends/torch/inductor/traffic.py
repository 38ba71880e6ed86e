"""This module counts the bytes that a kernel moves, from the scheduler's nodes.

A byte counts once however many threads touch it, and what a kernel writes and then reads back
counts only as written.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelext.backends.torch import costs as costs
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import footprint

_REMOVED = ("removed_buffers", "inplaced_to_remove")


class _Part(NamedTuple):
    name: str  # of a buffer
    loop: footprint.Loop | None  # None for all of it


def traffic(nodes: list[Any], code: Any = None) -> tuple[int, int]:
    """Return the bytes that a kernel reads and writes. `code` is what Inductor wrote it with."""
    if isinstance(nodes[0].node, hooks.UserDefinedTritonKernel):
        return _of_written(nodes[0].node)
    if isinstance(nodes[0].node, hooks.ExternKernel):
        return _of_library(nodes[0].node)
    graph = hooks.V.graph
    made = {name for node in nodes for name in node.get_buffer_names()}
    # Inductor drops the stores to these buffers, whose values stay in registers.
    removed = (getattr(x, name, ()) for x in (graph, code) for name in _REMOVED)
    gone = {name for names in removed for name in names}
    in_place = getattr(getattr(code, "args", None), "inplace_buffers", {})
    touched: dict[str, dict[str, list[_Part]]] = {"reads": {}, "writes": {}}
    for node in nodes:
        # Such a node also depends on the whole buffer that it updates, but doesn't load from it.
        updated = {name for output in node.get_outputs() for name in output.get_mutations()}
        for kind, buffers in touched.items():
            for access in accesses(node, kind):
                part = _Part(access.name, _loop(access, node))
                is_update = updated and loop_nodes(node) and not hasattr(access, "size")
                if kind == "writes" and access.name not in gone:
                    memory = getattr(in_place.get(access.name), "inner_name", access.name)
                    buffers.setdefault(memory, []).append(part)
                    if getattr(access, "mode", None):  # an atomic reads too
                        touched["reads"].setdefault(memory, []).append(part)
                elif kind == "reads" and access.name not in made and not is_update:
                    buffers.setdefault(access.name, []).append(part)
    read, written = (sum(map(_covered, buffers.values())) for buffers in touched.values())
    return read, written


def _of_library(call: Any) -> tuple[int, int]:
    if (counted := costs.of_update(call.fx_node)) and call.get_mutation_names():
        return counted
    outputs = [each.get_name() for each in results(call)] or [call.get_name()]
    written = sum(map(_size, dict.fromkeys([*outputs, *call.get_mutation_names()])))
    return sum(_viewed(call.inputs)), written


def _of_written(call: Any) -> tuple[int, int]:
    """Take a hand-written kernel to touch all of each tensor that it loads from or stores to."""
    stored = {each.get_name() for each in call.mutable_args}
    given = {name: each for name, each in call.kwargs.items() if isinstance(each, hooks.IRNode)}
    if found := getattr(call, "arg_accesses", None):  # older releases say only what is stored to
        loaded = [given[dep.name] for dep in found.read_writes.reads if dep.name in given]
    else:
        loaded = [t for t in given.values() if t.get_name() not in stored or not _is_new(t)]
    return sum(_viewed(loaded)), sum(_viewed(call.mutable_args))


def _is_new(tensor: Any) -> bool:
    """Say whether this is the result of `torch.empty`, which has no loop to fill it."""
    loops = getattr(hooks.V.graph.try_get_buffer(tensor.get_name()), "data", None)
    return bool(ranges := getattr(loops, "ranges", ())) and not any(ranges)


def _viewed(arguments: Any) -> Iterator[int]:
    """Yield the bytes of each buffer that these views of it show."""
    views = collections.defaultdict(set)
    for each in hooks.tree_leaves(list(arguments)):
        if isinstance(each, hooks.IRNode) and each.has_tensor_output():
            layout = each.get_layout()
            axes = tuple(
                (n, step) for n, step in zip(layout.size, layout.stride, strict=True) if step
            )
            views[each.get_name()].add((axes, layout.offset, each.get_dtype().itemsize))
    for name, parts in views.items():
        seen = sum(math.prod(hint(n) for n, _ in axes) * itemsize for axes, _, itemsize in parts)
        yield min(seen, _size(name) or seen)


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


def _covered(parts: list[_Part]) -> int:
    """Return the bytes of one buffer that these accesses touch between them."""
    name, loops = parts[0].name, [part.loop for part in parts if part.loop]
    if not (size := _size(name)) or len(loops) < len(parts):
        return size
    itemsize = int(hooks.V.graph.get_dtype(name).itemsize)
    distinct = {(index, *ranges.items()): (index, ranges) for index, ranges in loops}
    return footprint.elements(list(distinct.values()), size // itemsize) * itemsize


def _loop(access: Any, node: Any) -> footprint.Loop | None:
    """Return an access's index and ranges. An index that comes from data is taken not to repeat."""
    if not hasattr(access, "size"):
        return None
    index = access.index.xreplace(hooks.V.graph.sizevars.shape_env.backed_var_to_val)
    ranges = dict(zip(access.var_names, map(hint, access.size), strict=True))
    if from_data := sorted(index.free_symbols - ranges.keys(), key=str):
        steps = math.prod(hint(size) for group in node.get_ranges() for size in group)
        steps //= max(math.prod(n for variable, n in ranges.items() if index.has(variable)), 1)
        direct = (r for r in accesses(node, "reads") if hasattr(r, "size") and not r.is_indirect())
        tables = [r for r in direct if not hooks.V.graph.get_dtype(r.name).is_floating_point]
        listed = (math.prod(hint(n) for v, n in r.ranges.items() if r.index.has(v)) for r in tables)
        ranges |= dict.fromkeys(from_data, 1) | {
            from_data[0]: min(steps, max(listed, default=steps))
        }
    return index, ranges


def _size(name: str) -> int:
    buffer = hooks.V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    return hint(buffer.get_numel()) * int(buffer.get_dtype().itemsize)


def hint(size: Any) -> int:
    return int(hooks.V.graph.sizevars.optimization_hint(size))
