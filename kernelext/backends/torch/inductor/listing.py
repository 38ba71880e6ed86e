"""This module reads an FX graph, Dynamo's or ATen's, into a Stage whose origins are tags."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelext.backends.torch import costs as costs
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import tags
from kernelext.backends.torch.sharding import placements
from kernelext.model import Edge, Node, Stage, Value

_ASSIGNED = re.compile(r"\s+(\w+)(?::.*?)? = ")
_IN_PLACE = re.compile(
    r"(?!and_|or_|is_|not_)[a-z]\w*[^_]_|setitem|i(add|sub|mul|truediv|pow|and|or|xor)"
)
_RELEASES = re.compile(r";  (?:\w+ = )+None$")


def values(node: Any) -> list[Any]:
    """Return the fake values that a node produces or, for the output node, returns."""
    if node.op == "output":
        return [value for source in node.all_input_nodes for value in values(source)]
    value = node.meta.get("val", node.meta.get("example_value"))
    return [] if value is None else list(hooks.tree_leaves(value))


def op_name(node: Any) -> str:
    target = node.target
    if isinstance(target, str | hooks.OpOverload | hooks.OpOverloadPacket):
        return str(target)
    return str(getattr(target, "__name__", type(target).__name__))


def is_view(op: str) -> bool:
    """Say whether the operator of that name returns its first argument's memory."""
    target = op.startswith("aten.") and operator.attrgetter(op)(torch.ops)
    return getattr(target, "is_view", False) is True


def reuses_memory(op: str) -> bool:
    """Say whether the operator of that name gives a view, or works in place."""
    return is_view(op) or bool(re.match(r"aten\.(\w*[^_]_|_unsafe_view)\.|.*\.wait_tensor", op))


def positions(inputs: Iterable[Any]) -> dict[str, int]:
    return {node.name: at for at, node in enumerate(inputs)}


def read(module: Any, positions: dict[str, int], gradients: dict[str, int] | None = None) -> Stage:
    """Read a graph. `positions` says which of Dynamo's inputs each placeholder is.

    For a backward graph, `gradients` says the same of the input that each output belongs to.
    """
    text: list[str] = []
    nodes: list[Node] = []
    terminals: list[Node] = []
    ids = itertools.count()
    writers: dict[object, int] = {}  # the last node to change each piece of memory

    def graph(
        owner: Any, function: str, group: tuple[str, ...], operands: list[Edge]
    ) -> list[Edge]:
        lines = _code(owner, function)
        at = {
            m[1]: n for n, line in enumerate(lines, len(text) + 1) if (m := _ASSIGNED.match(line))
        }
        text.extend([*lines, ""])
        env: dict[Any, Edge] = {}
        placeholders = owner.graph.find_nodes(op="placeholder")
        if group and len(placeholders) <= len(operands):  # after a predicate, if there is one
            env.update(zip(placeholders[::-1], operands[::-1], strict=False))
        for node in owner.graph.nodes:
            inputs = [env[source] for source in node.all_input_nodes if source in env]
            if node.op == "output":
                return inputs
            if node in env or _body(owner, node):
                continue
            shapes, present = tuple(map(_value, values(node))), _present_shapes(node)
            placed = next(map(placements.words, values(node)), None)
            if not node.op.startswith("call"):
                known = not group and node.name in positions
                is_constant = node.op == "get_attr" and not known
                kind = "constant" if is_constant else "argument" if group else "input"
                details = (("position", str(positions[node.name])),) if known else ()
                start = Node(next(ids), kind, node.name, (), shapes, group, details=details)
                terminals.append(
                    dataclasses.replace(start, present_shapes=present, sharding=placed)
                )
                env[node] = Edge(terminals[-1].id, 0)
                continue
            bodies = [source for source in node.all_input_nodes if _body(owner, source)]
            # FlexAttention's bodies only adjust one score, and the products are its own work.
            is_container = bodies and not op_name(node).startswith("flex_attention")
            results = []
            for body in bodies:
                path = (*group, node.name, *[body.name] * (len(bodies) > 1))
                results += graph(_body(owner, body), body.name, path, inputs)
            if node.target is operator.getitem and inputs and _has_several(node.args[0]):
                inputs = [Edge(inputs[0].node, node.args[1] if type(node.args[1]) is int else 0)]
            nodes.append(
                Node(
                    next(ids),
                    op_name(node),
                    node.name,
                    tuple(results + inputs[:1] if bodies else inputs),
                    shapes,
                    group,
                    tags.unplaced(tags.of(node)),
                    at.get(node.name),
                    _details(node),
                    node.name if bodies else None,
                    flops=0 if is_container else costs.flops(node),
                    nbytes=0 if is_container else costs.nbytes(node),
                    present_shapes=present,
                    sharding=placed,
                    runs=None if "loop" in op_name(node) else 1,
                    after=tuple(dict.fromkeys(_unseen_writes(node, env, writers))),
                )
            )
            if _writes_in_place(node):
                writers[_memory(node.args[0])] = nodes[-1].id
            env[node] = Edge(nodes[-1].id, 0)
        return []

    results = graph(module, "forward", (), [])
    known = {node.id: node for node in [*nodes, *terminals]}
    for node, edge in zip(module.graph.output_node().all_input_nodes, results, strict=False):
        source = known[edge.node]
        position = (gradients or {}).get(node.name)
        details = () if position is None else (("gradient of", str(position)),)
        end = Node(next(ids), "output", source.name, (edge,), source.outputs[:1], details=details)
        writer = writers.get(_memory(node), -1) if writers else -1
        terminals.append(dataclasses.replace(end, after=(writer,) * (writer > edge.node)))
    links = {node.text_line: node.origins for node in nodes if node.text_line and node.origins}
    return Stage("", "python", "\n".join(text).rstrip(), links, tuple(nodes), tuple(terminals))


def text(name: str, module: Any) -> Stage:
    """Read only the text and the links of a graph and its bodies, which needs no shapes."""
    lines: list[str] = []
    links = {}
    for path, owner in module.named_modules():
        if isinstance(owner, torch.fx.GraphModule):
            origins = {node.name: tags.unplaced(tags.of(node)) for node in owner.graph.nodes}
            for line in [*_code(owner, path or "forward"), ""]:
                lines.append(line)
                if (assigned := _ASSIGNED.match(line)) and origins.get(assigned[1]):
                    links[len(lines)] = origins[assigned[1]]
    return Stage(name, "python", "\n".join(lines).rstrip(), links)


def _writes_in_place(node: Any) -> bool:
    in_place = _IN_PLACE.fullmatch(op_name(node)) or node.kwargs.get("inplace")
    return bool(in_place and node.args and isinstance(node.args[0], torch.fx.Node))


def _memory(node: Any) -> object:
    value = next(iter(values(node)), None)
    is_dense = isinstance(value, hooks.FakeTensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense and value is not None else node


def _unseen_writes(node: Any, env: dict[Any, Edge], writers: dict[object, int]) -> Iterator[int]:
    """Yield the nodes that changed this node's inputs through a view, which no edge shows."""
    for source in node.all_input_nodes if writers else ():
        if source in env and (writer := writers.get(_memory(source), -1)) > env[source].node:
            yield writer


def _code(module: Any, function: str) -> list[str]:
    """Return FX's printout of a graph, without its comments and its `x = None` statements."""
    source = module.graph.python_code("self", verbose=True).src
    lines = [_RELEASES.sub("", line) for line in source[source.index("def ") :].splitlines()]
    signature = lines[0].replace("def forward", f"def {function}")
    if len(signature) > 100:
        signature = re.sub(r"(?<=[\"\w]), (?=\w+(?::|, [a-z_]|\)))", ",\n        ", signature)
    code = [line for line in lines[1:] if line.strip() and not line.lstrip().startswith("#")]
    return [*signature.split("\n"), *code]


def _body(owner: Any, node: Any) -> Any:
    found = operator.attrgetter(node.target)(owner) if node.op == "get_attr" else None
    return found if isinstance(found, torch.fx.GraphModule) else None


def _has_several(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and len(values(node)) > 1


def _value(value: Any) -> Value:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return Value((), type(getattr(value, "real_obj", value)).__name__)  # as for a mesh
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return Value(shape, str(value.dtype).removeprefix("torch."))


def _present_shapes(node: Any) -> tuple[tuple[int, ...], ...]:
    """Return a node's shapes in this trace if any is symbolic, and none depends on data."""
    dense = (
        v.shape if isinstance(v, torch.Tensor) and not v.is_nested else () for v in values(node)
    )
    shapes = [[getattr(size, "node", size) for size in shape] for shape in dense]
    sizes = [size for shape in shapes for size in shape if not isinstance(size, int)]
    if not sizes or any(size.hint is None for size in sizes):
        return ()
    return tuple(tuple(int(getattr(size, "hint", size)) for size in shape) for shape in shapes)


def _details(node: Any) -> tuple[tuple[str, str], ...]:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    names += [f"argument {index}" for index in range(len(names), len(node.args))]
    given = [*zip(names, node.args, strict=False), *node.kwargs.items()]
    return tuple(
        (name, shown[:200])
        for name, value in given
        if not isinstance(value, torch.fx.Node) and " at 0x" not in (shown := str(value))
    )
