"""This module turns stages into one graph of anonymous vertices, which is what is aligned."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelext.analysis.diff import operands
from kernelext.analysis.diff.operands import Settings
from kernelext.model import Edge, Node, Source, Stage
from kernelext.model.diff import function_of

ANY = -1  # the slot of a commutative operation's operands
AFTER = -2  # the slot of an effect that must come first

_TERMINALS = ("input", "argument", "output")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_SUMS = ("add_any", "aten.add.Tensor")
_IN_PLACE = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "iand", "ior"}


class Link(NamedTuple):
    vertex: int
    slot: int  # which operand of the user this is
    output: int  # which result of the producer


@dataclass(slots=True)
class Vertex:
    node: Node
    result: str
    settings: Settings = ()
    inputs: list[Link] = field(default_factory=list)
    users: list[Link] = field(default_factory=list)
    name: str | None = None  # the user's own, for an input
    source: str = ""  # the text of its source line, which only ever breaks a tie
    function: str = ""  # if it calls a library's function, such as `relu`
    body: tuple[int, ...] = ()  # that function's operations

    @property
    def is_operation(self) -> bool:
        return self.node.op not in _TERMINALS


Graph = list[Vertex]  # producers come before their users


def graph_of(stages: Iterable[Stage], inputs: Iterable[str], sources: Iterable[Source]) -> Graph:
    graph: Graph = []
    named: dict[str, int | None] = dict.fromkeys(inputs)
    for stage in stages:
        _add(graph, stage, named)
    _flatten_sums(graph)
    texts = [{number: text.strip() for number, text in source.lines} for source in sources]
    for at, vertex in enumerate(graph):
        for producer, slot, output in vertex.inputs:
            graph[producer].users.append(Link(at, slot, output))
        if (origins := vertex.node.origins) and origins[0].places:
            source, line = origins[0].places[-1]
            vertex.source = texts[source].get(line, "")
        if vertex.node.op in _CALLS and vertex.node.opens and (body := _library_body(graph, at)):
            vertex.function, vertex.body = function_of(vertex.node), body
    return graph


def _library_body(graph: Graph, call: int) -> tuple[int, ...]:
    """Return a call's operations, which come just before it, unless any has a line of its own."""
    node, body = graph[call].node, []
    path, places = (*node.group, node.opens), [origin.places for origin in node.origins]
    for at in reversed(range(call)):
        if graph[at].is_operation:
            if (inner := graph[at].node).group[: len(path)] != path:
                break
            if [origin.places for origin in inner.origins] != places:
                return ()
            body.append(at)
    return tuple(reversed(body))


def _add(graph: Graph, stage: Stage, named: dict[str, int | None]) -> None:
    lines = ["", *stage.text.split("\n")] if stage.language in ("python", "hlo") else None
    result_text = functools.cache(operands.result_text)
    vertices: dict[int, int] = {}
    constants: dict[int, str] = {}
    overwritten: dict[Edge, Edge] = {}
    for node in sorted((*stage.terminals, *stage.nodes), key=lambda node: node.id):
        result = result_text(node.outputs)
        if node.op == "constant":  # a setting of each user, since compilers share them at will
            value = node.name if stage.language == "hlo" else dict(node.details).get("value", "")
            constants[node.id] = f"{result} {value.removeprefix('constant')}".strip()
            continue
        name = node.name if node.op == "input" and node.name in named else None
        if name and (known := named[name]) is not None and graph[known].result == result:
            vertices[node.id] = known  # after a graph break, each graph repeats the input
            continue
        vertex = Vertex(node, result, name=name)
        edges, settings = list(node.inputs), Settings()
        if vertex.is_operation:
            line = lines[node.text_line or 0] if lines else ""
            edges, settings = operands.read(node, stage.language, line)
        commutative = operands.is_commutative(node)
        for slot, edge in enumerate(edges):
            producer, output = overwritten.get(edge, edge)
            if producer in constants:
                settings += ((f"operand {slot}", constants[producer]),)
            elif producer in vertices:
                vertex.inputs.append(Link(vertices[producer], ANY if commutative else slot, output))
        if node.effect:
            vertex.inputs += [Link(vertices[at], AFTER, 0) for at in node.after if at in vertices]
        if stage.name == "fx" and edges and _is_in_place(node):
            overwritten[edges[0]] = Edge(node.id, 0)
        vertex.settings = operands.either_way(settings) if commutative else settings
        vertices[node.id] = len(graph)
        if name:
            named[name] = len(graph)
        graph.append(vertex)


def _is_in_place(node: Node) -> bool:
    """Say whether a node changes its first operand, whose old name Dynamo goes on using."""
    is_method = node.op.endswith("_") and not node.op.endswith("__")
    return node.op in _IN_PLACE or (is_method and not operands.is_commutative(node))


def _flatten_sums(graph: Graph) -> None:
    """Flatten each gradient's sum, since the order of its terms is no real difference.

    The last addition takes every term as an operand, and also the other additions, which are left
    with no operands.
    """
    uses = collections.Counter(link.vertex for vertex in graph for link in vertex.inputs)

    def is_sum(vertex: Vertex) -> bool:
        return vertex.node.op in _SUMS and vertex.node.backward and not vertex.settings

    for vertex in filter(is_sum, reversed(graph)):
        for link in vertex.inputs:  # this list grows as the loop runs
            part = graph[link.vertex]
            if is_sum(part) and uses[link.vertex] == 1 and part.result == vertex.result:
                vertex.inputs += part.inputs
                part.inputs = []
