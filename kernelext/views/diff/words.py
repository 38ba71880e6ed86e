"""This module words what every view of a `Diff` says: figures, counts and each row's source."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kernelext.model import Kernel, Node, Place
from kernelext.model.diff import Diff, Side
from kernelext.support.wording import duration, quantity

STATUSES = ("added", "removed", "changed")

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
    return {status: counted[status] for status in STATUSES if counted[status]}


def verdict(pairs: Iterable[Any]) -> str:
    return ", ".join(f"{n:,} {status}" for status, n in counts(pairs).items()) or "no difference"


def target(side: Side) -> str:
    return side.target_title + ", generated without the device" * (not side.attached)


def path(node: Node) -> str:
    backward = node.backward and not any("backward" in part for part in node.group)
    return " / ".join(["backward"] * backward + list(node.group))


def place(item: Node | Kernel) -> Place | None:
    """Return the innermost line of the user's code that an operation or a kernel came from."""
    return next((origin.places[-1] for origin in item.origins if origin.places), None)


class SourceLines:
    def __init__(self, side: Side) -> None:
        self._labels = [source.label for source in side.sources]
        self._texts = [dict(source.lines) for source in side.sources]

    def at(self, place: Place) -> tuple[str, str]:
        """Return a place's label, such as "In [3]:7", and the text of that line."""
        label = self._labels[place.source]
        where = f"{label}:{place.line}" if label else f"line {place.line}"
        return where, self._texts[place.source].get(place.line, "").strip()
