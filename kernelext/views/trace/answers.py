"""This module words what `%%kernels` opens with: each target's launches, time and memory."""

from collections.abc import Iterator
from typing import NamedTuple

from kernelext.model import Trace
from kernelext.model.boundary import Boundary
from kernelext.model.estimate import memory_words, time_words
from kernelext.support.wording import clip, quantity
from kernelext.views.trace import names
from kernelext.views.trace.opening import shown_targets

_LARGE = 10**6  # bytes. In text, a smaller boundary isn't worth a line.
_MOST_BOUNDARIES = 3


class Answer(NamedTuple):
    target: str
    launches: str
    time: str  # empty where none is estimated
    memory: str


def answer(trace: Trace) -> Answer | None:
    """Return a target's answer, if that needs no compiling."""
    if not (estimate := trace.ready_estimate()):
        return None
    launches = "launches unknown"
    if trace.has_kernels:
        launches = f"{trace.launches:,} launch{'es' * (trace.launches != 1)}"
        launches = "at least " * (not trace.complete) + launches
    return Answer(trace.target, launches, time_words(estimate), memory_words(estimate))


def answers(trace: Trace) -> list[Answer]:
    rows = [found for each in shown_targets(trace) if (found := answer(each))]
    blank = "time not estimated" * any(row.time for row in rows)
    return [row._replace(time=row.time or blank) for row in rows]


def as_lines(rows: list[Answer]) -> list[str]:
    """Return one line for each target, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n] for row in rows)
    return [f"{name}  {' · '.join(cells)}".rstrip() for name, *cells in padded]


def caveats(trace: Trace) -> Iterator[str]:
    """Yield the sentences that say what the answers are, and what they leave out."""
    found = [e for each in shown_targets(trace) if (e := each.ready_estimate())]
    if found:
        has_time = any(each.seconds is not None for each in found)
        yield "Time and memory are estimates." if has_time else "Memory is an estimate."
    if any(each.is_over_default for each in found):
        yield "To let JAX take over 75% of a card, raise XLA_PYTHON_CLIENT_MEM_FRACTION."
    if gaps := list(dict.fromkeys(gap for each in found for gap in each.gaps)):
        yield f"Not counted: {clip('; '.join(gaps), 300)}."


def total_bytes(boundary: Boundary) -> int:
    return (boundary.nbytes or 0) * boundary.count


def dearest_boundaries(trace: Trace) -> dict[int | None, str]:
    """Return a sentence on the largest boundary of each of the few lines that have large ones."""
    largest: dict[int | None, Boundary] = {}
    for each in sorted(trace.ready_boundaries() or (), key=total_bytes, reverse=True):
        if total_bytes(each) >= _LARGE and each.line and len(largest) < _MOST_BOUNDARIES:
            largest.setdefault(each.line, each)
    whose = f" on {trace.target}" * bool(trace.beside)
    return {
        line: f"{quantity(total_bytes(each), 'B')} go from "
        f"{names.what(each.producer)} to {names.what(each.consumer)}{whose}. {each.reason}"
        for line, each in largest.items()
    }
