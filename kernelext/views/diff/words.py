"""This module phrases what every view of a `Diff` says: figures, counts and each row's source."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kernelext.model import Node
from kernelext.model.diff import Diff, Side
from kernelext.support.wording import duration, quantity

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "operations": ("Operations", "{:,}".format),
    "flops": ("FLOPs", lambda n: quantity(n, "").strip()),
    "nbytes": ("Bytes, unfused", lambda n: quantity(n, "B")),
    "launches": ("Kernel launches", "{:,}".format),
    "kernel_bytes": ("Bytes in kernels", lambda n: quantity(n, "B")),
    "seconds": ("Time, profiled", duration),
}


class Figure(NamedTuple):
    name: str
    before: str
    after: str
    change: str  # empty if there is none


def figures(diff: Diff) -> list[Figure]:
    """Return the figures that both traces have."""
    found = []
    for field, (name, spell) in _FIGURES.items():
        old, new = getattr(diff.before, field), getattr(diff.after, field)
        if old is None or new is None:
            continue
        change = f"{'+' if new > old else '-'}{spell(abs(new - old))}" * (new != old)
        if old and field not in ("operations", "launches") and abs(new / old - 1) >= 0.005:
            change += f" ({new / old - 1:+,.0%})"
        found.append(Figure(name, spell(old), spell(new), change))
    return found


def counts(pairs: Iterable[Any]) -> dict[str, int]:
    counted = collections.Counter(pair.status for pair in pairs)
    return {each: counted[each] for each in ("added", "removed", "changed") if counted[each]}


def verdict(pairs: Iterable[Any]) -> str:
    return ", ".join(f"{n:,} {status}" for status, n in counts(pairs).items()) or "no difference"


def target(side: Side) -> str:
    return side.target_title + ", generated without the device" * (not side.attached)


def path(node: Node) -> str:
    backward = node.backward and not any("backward" in part for part in node.group)
    return " / ".join(["backward"] * backward + list(node.group))


def source_line(side: Side, node: Node) -> tuple[str, str]:
    """Return the label, such as "In [3]:7", and the text of an operation's innermost line."""
    place = next((origin.places[-1] for origin in node.origins if origin.places), None)
    if place is None:
        return "", ""
    source = side.sources[place.source]
    where = f"{source.label}:{place.line}" if source.label else f"line {place.line}"
    return where, dict(source.lines).get(place.line, "").strip()
