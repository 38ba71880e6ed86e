"""A large graph's groups as a short indented list, for the views that can't draw it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from kernelext.model import Stage
from kernelext.views.receipts import count

SMALL = 60  # operations: so few read as well in the text
MOST_ROWS = 24
_NUMBER = re.compile(r"( #\d+|\[\d+\]|[_.]?\d+)$")
_TELLING = 1 / 50  # of all operations

Path = tuple[str, ...]


def outline(graph: Stage) -> list[str]:
    """Numbered siblings are one row, with how many there are and the operations in all of them."""
    if len(graph.nodes) <= SMALL:
        return []
    sizes: Counter[Path] = Counter()
    instances: dict[Path, set[Path]] = defaultdict(set, {(): {()}})
    for group, size in Counter(node.group for node in graph.nodes).items():
        stems = tuple(_NUMBER.sub("", name) or "layer" for name in group)
        for depth in range(1, len(group) + 1):
            sizes[stems[:depth]] += size
            instances[stems[:depth]].add(group[:depth])
    # A group is no larger than its parent, so the largest ones make a tree.
    largest = dict(sizes.most_common(MOST_ROWS))
    shown = [path for path in sizes if largest.get(path, 0) >= _TELLING * len(graph.nodes)]

    def rows(parent: Path) -> Iterator[tuple[str, int]]:
        for path in (path for path in shown if path[:-1] == parent):
            times = max(Counter(each[:-1] for each in instances[path]).values())
            yield "  " * len(parent) + path[-1] + f" \u00d7{times}" * (times > 1), sizes[path]
            yield from rows(path)

    listed = list(rows(()))
    width = min(48, max((len(name) for name, _ in listed), default=0))
    return [f"{name:{width}}  {count(size, 'op'):>11}" for name, size in listed]
