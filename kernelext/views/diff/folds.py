"""Chooses the rows of a long comparison to show: the differences, with a little around them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

CONTEXT = 2


class Fold(NamedTuple):
    start: int
    stop: int
    differing: int  # not zero only where the list was cut short


def folded(pairs: Sequence[Any], span: range, most: int) -> Iterator[int | Fold]:
    """At most that many rows' indices, and folds for the rest of the span."""
    differing = [at for at in span if pairs[at].status != "same"]
    near = {at + step for at in differing[:most] for step in range(-CONTEXT, CONTEXT + 1)}
    yield from _with_folds(sorted(at for at in near if at in span)[:most], span, differing)


def opened(pairs: Sequence[Any], span: range, most: int) -> Iterator[int | Fold]:
    """What takes a fold's place."""
    if any(pairs[at].status != "same" for at in span):
        return folded(pairs, span, most)
    return _with_folds(span[:most], span, [])


def _with_folds(shown: Sequence[int], span: range, differing: list[int]) -> Iterator[int | Fold]:
    start = span.start
    for at in (*shown, span.stop):
        if at - start == 1:  # a fold would take as much room
            yield start
        elif at > start:
            yield Fold(start, at, sum(n >= start for n in differing) if at == span.stop else 0)
        if at < span.stop:
            yield at
        start = at + 1
