"""This module phrases what every view of a `Diff` says: figures, counts and each row's source."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kernelext.analysis.diff.written import is_written
from kernelext.model import Finding, Kernel, Node
from kernelext.model.diff import Diff, KernelPair, Side
from kernelext.support.wording import count, duration, in_memory, quantity, rough_time
from kernelext.views.trace import names

MOST_TIMED = 6  # kernels
TIMES_TITLE = "Time by kernel, the largest change first"

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "operations": ("Operations", "{:,}".format),
    "flops": ("FLOPs", lambda n: quantity(n, "").strip()),
    "nbytes": ("Bytes, unfused", lambda n: quantity(n, "B")),
    "launches": ("Kernel launches", "{:,}".format),
    "kernel_bytes": ("Bytes in kernels", lambda n: quantity(n, "B")),
    "seconds": ("Time, profiled", duration),
}
_RESOURCES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "registers": ("Registers", str),
    "spills": ("Spills", str),
    "shared_bytes": ("Shared memory", in_memory),
}


class Figure(NamedTuple):
    name: str
    before: str
    after: str
    change: str  # empty if there is none


def figures(diff: Diff) -> list[Figure]:
    """Return the figures that both traces have."""
    is_edit = _is_edit(diff)
    found = [*_resources(diff), *(() if is_edit else _estimates(diff))]
    for field, (name, spell) in _FIGURES.items():
        if is_edit and field not in ("launches", "seconds"):
            continue
        old, new = getattr(diff.before, field), getattr(diff.after, field)
        if old is None or new is None or not diff.stages:
            continue
        is_count = field in ("operations", "launches")
        found.append(Figure(name, spell(old), spell(new), _change(old, new, spell, is_count)))
    return found


def kernel_times(diff: Diff) -> list[Figure]:
    """Return how each kernel's time changed, if both traces were timed. The rows add up."""
    old, new = diff.before.seconds, diff.after.seconds
    if old is None or new is None or not diff.kernels:
        return []

    def total(pairs: Iterable[KernelPair]) -> list[float]:
        return [
            sum(each or 0 for each in side)
            for side in zip(*(p.seconds for p in pairs), strict=True)
        ]

    def row(name: str, *times: float | None) -> Figure:
        # The profiler gives no time to a kernel that it didn't see, which isn't a time of zero.
        texts = (
            "none" if each is None else duration(each) if each else "not seen" for each in times
        )
        change = "unknown" if 0 in times else _change(times[0] or 0, times[1] or 0, duration)
        return Figure(name, next(texts), next(texts), change)

    pairs = sorted(diff.kernels, key=lambda p: -abs((p.seconds[1] or 0) - (p.seconds[0] or 0)))
    shown = MOST_TIMED + (len(pairs) == MOST_TIMED + 1)
    rows = [row(_timed_name(pair), *pair.seconds) for pair in pairs[:shown]]
    if rest := pairs[shown:]:
        rows.append(row(count(len(rest), "other kernel"), *(each or None for each in total(rest))))
    ours, theirs = total(pairs)
    return [*rows, row("not attributed", max(old - ours, 0) or None, max(new - theirs, 0) or None)]


def _timed_name(pair: KernelPair) -> str:
    kernel = pair.latest
    was = names.what(pair.before or kernel)
    name = f"{was} → " * (was != names.what(kernel)) + names.short_name(kernel)
    return name + f", {names.source(kernel)}" * bool(kernel.module and kernel.frame)


def kernel_place(kernel: Kernel) -> str:
    return " · ".join(filter(None, [kernel.module, lines(kernel.lines)]))


def findings(diff: Diff) -> tuple[Finding, ...]:
    """Return the findings, without those about figures that aren't shown."""
    hidden = ("The FLOPs of ",) * _is_edit(diff)
    return tuple(each for each in diff.findings if not each.message.startswith(hidden))


def _is_edit(diff: Diff) -> bool:
    """Say whether only hand-written kernels differ. Costs and estimates can't see into those."""
    pairs = [pair for pair in diff.kernels or () if pair.status != "same"]
    return bool(diff.text and pairs) and all(
        any(kernel and is_written(kernel) for kernel in (pair.before, pair.after)) for pair in pairs
    )


def _resources(diff: Diff) -> Iterator[Figure]:
    sides = (diff.text.before.resources, diff.text.after.resources) if diff.text else (None, None)
    for field, (name, spell) in _RESOURCES.items():
        old, new = (getattr(each, field, None) for each in sides)
        if old is not None and new is not None:
            yield Figure(name, spell(old), spell(new), _change(old, new, spell, is_count=True))


def _estimates(diff: Diff) -> Iterator[Figure]:
    """Yield the estimated time and memory. Between lower bounds, no change can be told."""
    old, new = diff.before.estimate, diff.after.estimate
    if not (old and new):
        return
    if old.seconds is not None and new.seconds is not None:
        times = (
            f"≥ {rough_time(e.low or 0)}" if e.gaps else rough_time(e.seconds or 0)
            for e in (old, new)
        )
        is_known = diff.estimated_seconds is not None
        change = _change(old.seconds, new.seconds, rough_time) if is_known else "unknown"
        yield Figure("Time, estimated", next(times), next(times), change)
    peaks = ("≥ " * (not e.peak_is_whole) + in_memory(e.peak_bytes) for e in (old, new))
    is_known = diff.estimated_peak_bytes is not None
    change = _change(old.peak_bytes, new.peak_bytes, in_memory) if is_known else "unknown"
    yield Figure("Memory, estimated", next(peaks), next(peaks), change)


def _change(old: Any, new: Any, spell: Callable[[Any], str], is_count: bool = False) -> str:
    change = f"{'+' if new > old else '-'}{spell(abs(new - old))}" * (
        not math.isclose(new, old, rel_tol=1e-12)
    )
    if old and not is_count and abs(new / old - 1) >= 0.005:
        change += f" ({new / old - 1:+,.0%})"
    return change


def counts(pairs: Iterable[Any]) -> dict[str, int]:
    counted = collections.Counter(pair.status for pair in pairs)
    return {each: counted[each] for each in ("added", "removed", "changed") if counted[each]}


def verdict(pairs: Iterable[Any]) -> str:
    return ", ".join(f"{n:,} {status}" for status, n in counts(pairs).items()) or "no difference"


def lines(numbers: Iterable[int]) -> str:
    """Return "line 2, 4-29", or nothing if there are none."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run
    return f"line {', '.join(parts)}" * bool(parts)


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
