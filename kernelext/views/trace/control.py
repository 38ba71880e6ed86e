"""This module words a jaxpr's numbered branches and loop arguments by what they are for."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelext.model import Node, Stage

Path = tuple[str, ...]


def worded(stage: Stage) -> Stage:
    """Return a stage to draw, with "if true" for "branch 1" and "carried value" for an argument."""
    openers = {(*n.group, n.opens): n for n in stage.nodes if n.opens and n.op in ("cond", "scan")}
    if stage.language != "jaxpr" or not (openers or any(map(_number, stage.terminals))):
        return stage
    nodes = {node.id: node for node in (*stage.nodes, *stage.terminals)}
    branches = {
        (*path, f"branch {index}"): words
        for path, node in openers.items()
        if node.op == "cond"
        for index, words in enumerate(_conditions(node, nodes))
    }

    @functools.cache
    def path(old: Path) -> Path:
        return tuple(branches.get(old[: at + 1], _numbered(part)) for at, part in enumerate(old))

    def reworded(node: Node) -> Node:
        old, group = node.group, path(node.group)
        name = _role(int(at), openers.get(old)) if (at := _number(node)) else node.name
        return node if (group, name) == (old, node.name) else replace(node, group=group, name=name)

    operations, ends = (tuple(map(reworded, each)) for each in (stage.nodes, stage.terminals))
    return replace(stage, nodes=operations, terminals=ends)


def _conditions(cond: Node, nodes: Mapping[int, Node]) -> Iterator[str]:
    """Yield when each branch is taken, if that can be said better than by its index."""
    details = dict(cond.details)
    if platforms := details.get("branches_platforms"):
        for names in ast.literal_eval(platforms):
            yield f"on {', '.join(names)}" if names else "on other platforms"
    elif "operand 0" not in details and cond.inputs:  # the index is computed, and is the first
        index = nodes[cond.inputs[0].node]
        sources = [nodes[edge.node].outputs[edge.output].dtype for edge in index.inputs]
        if index.op == "convert_element_type" and sources == ["bool"]:
            yield from ("if false", "if true")


def _numbered(part: str) -> str:
    return re.sub(r"^branch (\d+)$", r"if the index is \1", part)


def _number(node: Node) -> str:
    """Return the position of a body's argument that has no name, or ""."""
    unnamed = node.op == "argument" and not node.ref and re.fullmatch(r"argument (\d+)", node.name)
    return unnamed[1] if unnamed else ""


def _role(position: int, scan: Node | None) -> str:
    details = dict(scan.details) if scan else {}
    if "num_carry" not in details:
        return "passed in"
    fixed, carried = int(details["num_consts"]), int(details["num_carry"])
    if position < fixed:
        return "same in each step"
    return "carried value" if position < fixed + carried else "this step's slice"
