"""This module groups a kernel graph's nodes by launch, and finds each launch's kernel."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from kernelext.analysis.launches import ROW, of_each
from kernelext.model import Kernel, Node, Stage
from kernelext.views.trace.regroup import MANY, Path, UserGroups


def group_launches(
    graph: Stage, kernels: Sequence[Kernel], first: Stage
) -> tuple[Stage, dict[Path, int]]:
    """Return the graph without its text, and for each launch's group an index into `kernels`."""
    within = of_each(graph, kernels)
    nodes = []
    origins: dict[Path, set[int]] = defaultdict(set)
    for node, launch in zip(graph.nodes, within, strict=True):
        if launch:
            origins[launch.path] |= {origin.id for origin in node.origins}
            # A lone instruction is drawn as a group too.
            opens = node.opens if len(node.group) >= len(launch.path) else launch.path[-1]
            details = tuple(each for each in node.details if each[0] != ROW)
            node = dataclasses.replace(node, opens=opens, details=details)
        nodes.append(node)

    rows = dict(filter(None, within))
    new_paths = _new_paths(origins, first) if len(rows) > MANY else {}
    moved = {node.id: _moved(node, new_paths) for node in (*nodes, *graph.terminals)}
    # What launches nothing, such as a view of a weight, goes beside the first kernel that uses it.
    homes: dict[int, tuple[Path, Path]] = {}
    for node, launch in reversed(list(zip(nodes, within, strict=True))) if new_paths else ():
        home = (launch.path[:-1], new_paths[launch.path][:-1]) if launch else homes.get(node.id)
        if home and not launch and not node.opens and node.group == home[0]:
            moved[node.id] = dataclasses.replace(node, group=home[1])
        homes |= {edge.node: home for edge in node.inputs if home}
    for end in graph.terminals if new_paths else ():
        # A buffer that several kernels fill, as for `cat`, stays beside the last of them.
        if end.op == "argument" and end.inputs:
            beside = moved[end.inputs[-1].node].group[:-1]
            moved[end.id] = dataclasses.replace(end, group=beside)
    grouped = dataclasses.replace(
        graph,
        text="",
        links={},
        nodes=tuple(moved[node.id] for node in nodes),
        terminals=tuple(moved[node.id] for node in graph.terminals),
    )
    return grouped, {new_paths.get(path, path): index for path, index in rows.items()}


def _path(node: Node) -> Path:
    return (*node.group, node.opens) if node.opens else node.group


def _new_paths(origins: dict[Path, set[int]], first: Stage) -> dict[Path, Path]:
    """Return each launch's path inside the module or function that has most of its operations."""
    groups = UserGroups(first)
    new_paths = {}
    for path, ids in origins.items():
        module = groups.of(ids)
        if module and path[0].split(",")[0] == module[0]:  # both start with "graph 2"
            module = module[1:]
        new_paths[path] = (*path[:-1], *module, path[-1])
    return new_paths


def _moved(node: Node, new_paths: dict[Path, Path]) -> Node:
    path = _path(node)
    for depth in range(1, len(path) + 1):
        if new_path := new_paths.get(path[:depth]):
            moved = (*new_path, *path[depth:])
            return dataclasses.replace(node, group=moved[:-1] if node.opens else moved)
    return node
