"""This module knows which accesses of two programs a GPU would keep in order.

Programs run here one after another, but on a GPU only atomics order them: what a program did
before it released an element comes before what another does after it acquired that element.
"""

import heapq
from typing import Any, NamedTuple


class Access(NamedTuple):
    program: str
    stretch: int  # of that program, between two releases
    place: Any


class Order:
    """An Order is a graph in which each stretch, or release, points to what came before it."""

    def __init__(self) -> None:
        # Both lists are numbered from 1, so that 0 can mean none.
        self._before: list[list[int]] = [[]]
        self.accesses: list[Access] = [Access("", 0, None)]
        self.begin("")

    def begin(self, program: str) -> None:
        self.program = program
        self.first_own = len(self.accesses)  # those with lower numbers are other programs'
        self._stretch = self._add([])
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._known: set[int] = set()
        self._pending: list[int] = []  # a heap, of negated numbers

    def access(self, place: Any) -> int:
        """Return the number of an access that the running program makes now."""
        key = self._stretch, id(place.text), place.line
        if key not in self._numbers:
            self._numbers[key] = len(self.accesses)
            self.accesses.append(Access(self.program, self._stretch, place))
        return self._numbers[key]

    def acquire(self, releases: list[int]) -> None:
        self._before[self._stretch] += releases
        for release in releases:
            heapq.heappush(self._pending, -release)

    def release(self, earlier: list[int]) -> int:
        """Return a release that follows `earlier` ones of the same elements."""
        ended = self._stretch
        release = self._add([ended, *earlier])
        self._stretch = self._add([ended])
        return release

    def comes_first(self, access: int) -> bool:
        """Say whether another program's access is sure to precede what this one does now."""
        stretch = self.accesses[access].stretch
        # What precedes a node has a lower number, so the search need go no lower than this one.
        while self._pending and -self._pending[0] >= stretch:
            if (node := -heapq.heappop(self._pending)) not in self._known:
                self._known.add(node)
                for earlier in self._before[node]:
                    heapq.heappush(self._pending, -earlier)
        return stretch in self._known

    def _add(self, before: list[int]) -> int:
        self._before.append(before)
        return len(self._before) - 1
