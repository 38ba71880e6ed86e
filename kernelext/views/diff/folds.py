"""This module chooses which rows of a long comparison to show: those near a difference."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

CONTEXT = 2


class Fold(NamedTuple):
    start: int
    stop: int
    differing: int  # how many of its rows differ: none, unless the list was cut short here


def folded(pairs: Sequence[Any], span: range, most: int) -> Iterator[int | Fold]:
    """Yield the indices of up to `most` rows near differences, and folds for the other rows."""
    differing = [at for at in span if pairs[at].status != "same"]
    near = {at + step for at in differing[:most] for step in range(-CONTEXT, CONTEXT + 1)}
    yield from _with_folds(sorted(at for at in near if at in span)[:most], span, differing)


def opened(pairs: Sequence[Any], span: range, most: int) -> Iterator[int | Fold]:
    """Return the rows and smaller folds that replace a fold when the user opens it."""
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
