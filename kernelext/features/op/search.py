"""This module orders the candidate arguments that are tried for an operator's sample call."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def likeliest_first(
    families: Sequence[Sequence[Sequence[T]]], most_changes: int = 3
) -> Iterator[list[T]]:
    """Yield argument lists. Each family lists every argument's candidates, the likeliest first.

    Each family's first choices come first, then every way to change one argument, then two.
    """
    for count, choices in itertools.product(range(most_changes + 1), families):
        for places in itertools.combinations(range(len(choices)), count):
            for others in itertools.product(*(choices[place][1:] for place in places)):
                changed = dict(zip(places, others, strict=True))
                yield [changed.get(place, each[0]) for place, each in enumerate(choices)]
