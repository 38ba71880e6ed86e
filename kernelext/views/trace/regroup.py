"""This module groups a compiled graph by the user's modules and functions, as compiling doesn't."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable

from kernelext.model import Node, Stage

Path = tuple[str, ...]

MANY = 24  # with no more parts than this, a graph is clearer flat


class UserGroups:
    """UserGroups are the modules and functions that hold the first stage's operations."""

    def __init__(self, first: Stage) -> None:
        self._groups = {origin.id: node.group for node in first.nodes for origin in node.origins}

    def of(self, origins: Iterable[int]) -> Path:
        """Return the path that leads, at each level, into the group with most of these operations.

        A tie goes to the later group, since a fusion runs when its last operation is due.
        """
        paths = [self._groups[i] for i in sorted(origins, reverse=True) if i in self._groups]
        outer: Path = ()
        while paths:
            depth = len(outer) + 1
            [(inner, _)] = Counter(path[:depth] for path in paths).most_common(1)
            if inner == outer:
                break
            outer, paths = inner, [path for path in paths if path[:depth] == inner]
        return outer


def regrouped(graph: Stage, first: Stage) -> Stage:
    """Move each outermost HLO instruction, with its body, into one of the first stage's groups."""

    def part(node: Node) -> str | int:
        return node.group[0] if node.group else node.opens or node.id

    origins: dict[str | int, set[int]] = defaultdict(set)
    for node in graph.nodes:
        origins[part(node)] |= {origin.id for origin in node.origins}
    if len(origins) <= MANY:
        return graph
    groups = UserGroups(first)
    paths = {name: groups.of(ids) for name, ids in origins.items() if ids}
    # An instruction that the compiler added, such as a copy, goes with its first user.
    parts = {node.id: part(node) for node in graph.nodes}
    for node in reversed(graph.nodes):
        for name in (parts.get(edge.node) for edge in node.inputs):
            if name is not None and not origins[name] and part(node) in paths:
                paths[name] = paths[part(node)]

    def moved(node: Node) -> Node:
        path = paths.get(part(node))
        return dataclasses.replace(node, group=(*path, *node.group)) if path else node

    nodes, terminals = (tuple(map(moved, each)) for each in (graph.nodes, graph.terminals))
    return dataclasses.replace(graph, nodes=nodes, terminals=terminals)
