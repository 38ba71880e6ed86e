"""This module lists a large graph's groups, indented, for the views that can't draw the graph."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kernelext.model import Node, Stage
from kernelext.support.wording import count
from kernelext.views.trace.control import worded

SMALL = 60  # a graph with no more operations than this needs no outline
MOST_ROWS = 24
_ALIKE, _LEAST = 0.7, 3  # as in the explorer, a repeat is 3 groups that are 70% alike
_NUMBER = re.compile(r"(\[\d+\]|[_.]?\d+)?( #\d+)?$")


def outline(graph: Stage) -> list[str]:
    if len(graph.nodes) <= SMALL:
        return []
    rows = list(_rows(worded(graph).nodes, 0, 1))
    # A group weighs no more than its parent, so the heaviest ones make a tree.
    lightest = sorted((0, *(weight for *_, weight in rows)))[-MOST_ROWS - 1 :][0]
    kept = [(name, size) for name, size, weight in rows if weight > lightest]
    width = min(48, max((len(name) for name, _ in kept), default=0))
    return [f"{name:{width}}  {size}" for name, size in kept]


def _rows(nodes: Sequence[Node], depth: int, times: int) -> Iterator[tuple[str, str, int]]:
    """Yield each group's title, size and weight: the operations in all of its repeats."""
    groups = defaultdict(list)
    for node in nodes:
        if len(node.group) > depth:
            groups[node.group[depth]].append(node)
    runs: list[list[str]] = []
    for name in groups:
        last = runs[-1][-1] if runs else None
        if last and _stem(last) == _stem(name) and _alike(groups[last], groups[name]):
            runs[-1].append(name)
        else:
            runs.append([name])
    for run in runs:
        for names in [run] if len(run) >= _LEAST else [[name] for name in run]:
            n, shown = len(names), groups[names[len(names) // 2]]
            called = {name.partition(" #")[0] for name in names}
            label = called.pop() if len(called) == 1 else _stem(names[0]) or "layer"
            title = "  " * depth + (f"{label} \u00d7{n}" if n > 1 else names[0])
            yield title, count(len(shown), "op") + " each" * (n > 1), len(shown) * n * times
            yield from _rows(shown, depth + 1, times * n)


def _stem(name: str) -> str:
    return _NUMBER.sub("", name)


def _alike(*groups: list[Node]) -> bool:
    a, b = (Counter((node.op, node.outputs) for node in nodes) for nodes in groups)
    return (a & b).total() >= _ALIKE * max(a.total(), b.total())
