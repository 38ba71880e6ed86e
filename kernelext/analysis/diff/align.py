"""This module pairs the vertices of two graphs.

Vertices with all the same ancestors or descendants pair first. Pairs then spread along edges, the
likeliest first, stepping over what only one graph has. So a place among identical layers is found
by counting from both ends, and the work at each vertex is bounded.
"""

import collections
import heapq
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from kernelext.analysis.diff.context import DEPTH, DOWN, UP, Context
from kernelext.analysis.diff.dataflow import Graph
from kernelext.support import progress

Partners = list[int | None]
Pair = tuple[int, int]  # a vertex of each graph
Rivals = tuple[list[int], list[int]]  # some vertices of each graph
Key = Callable[[Context, int], Hashable]

_MOST_RIVALS = 36  # pairs that are weighed against each other
_MOST_NEIGHBOURS = 64  # a value with more users says little about any of them
_TALL = 8  # a vertex with a path of this many steps behind it is tall
_MOST_SKIPPED = 48  # vertices searched for the far side of an edit

# These weights add up to a pair's score. Each matching hash of what lies ahead of it adds 1.
_SAME_LABEL, _SAME_WHOLE, _SAME_SOURCE = 3.0, 1.0, 0.7
_NEIGHBOUR, _OTHER_SLOT, _STRANGER = 3.0, 1.5, -1.5
_BEHIND, _SKIPPED = 0.1, -1.0
_LEAST = 1.5


def align(before: Graph, after: Graph) -> tuple[Partners, Partners]:
    """Return, for each vertex of either graph, its counterpart in the other or None."""
    return _Alignment(before, after).run()


class _Alignment:
    def __init__(self, before: Graph, after: Graph) -> None:
        self.graphs = (before, after)
        self.shared = shared = _lasting_names(before, after)
        # Labels are numbered as they come, as Python's hash of a string differs from run to run.
        numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self.a, self.b = (Context(graph, numbers, shared) for graph in self.graphs)
        self.partners: tuple[Partners, Partners] = ([None] * len(before), [None] * len(after))
        # An item is (waits for surer pairs, negated score, a, b, direction, vertices skipped).
        self.queue: list[tuple[bool, float, int, int, int, int]] = []

    def run(self) -> tuple[Partners, Partners]:
        self._anchor()
        self._spread()
        # Pair what no edge led to, and what is symmetric, by keys with less and less context.
        keys: list[Key] = [
            lambda c, v: (c.whole[UP][v], c.whole[DOWN][v]),
            lambda c, v: c.whole[UP][v],
            lambda c, v: c.whole[DOWN][v],
            lambda c, v: (c.labels[v], c.near[:, v, DEPTH + 1].tobytes()),
            lambda c, v: (c.kinds[v], c.near[:, v, 1].tobytes()),
            lambda c, v: (c.labels[v], c.near[UP, v, DEPTH]),
            lambda c, v: (c.labels[v], c.near[DOWN, v, DEPTH]),
            lambda c, v: c.labels[v],
            lambda c, v: c.kinds[v],
        ]
        for key in keys:
            unpaired = (self._free(side, range(len(self.graphs[side]))) for side in (0, 1))
            for ours, theirs in self._groups(key, *unpaired):
                for a, b in zip(self._free(0, ours), self._free(1, theirs), strict=False):
                    self._offer([(a, b)], UP)
                    self._offer([(a, b)], DOWN)
                    self._spread()
        return self.partners

    def _anchor(self) -> None:
        """Pair the inputs that kept their names, and unique vertices that are far from any edit."""
        old, new = ({v.name: at for at, v in enumerate(g) if v.name} for g in self.graphs)
        pairs = [(a, new[name]) for name, a in old.items() if name in self.shared]
        for a, b in pairs:
            self._pair(a, b)
        for direction in (UP, DOWN):
            ours, theirs = (_unique(c.whole[direction]) for c in (self.a, self.b))
            found = [(a, theirs[key]) for key, a in ours.items() if key in theirs]
            left, right = np.array(found, int).reshape(-1, 2).T
            far = (self.a.near[:, left] == self.b.near[:, right]).all(axis=(0, 2)).tolist()
            heights = self.a.heights(direction)
            for (a, b), is_far in zip(found, far, strict=True):
                if self.partners[0][a] is not None or self.partners[1][b] is not None:
                    continue
                # A short branch could belong to any layer, so only a tall one is paired at once.
                if is_far and heights[a] >= _TALL and self._same_source(a, b):
                    self._pair(a, b)
                    pairs.append((a, b))
                else:
                    self._offer([(a, b)], 1 - direction, waits=heights[a] < _TALL)
        for a, b in pairs:
            self._look_around(a, b)

    def _spread(self) -> None:
        while self.queue:
            waits, negated, a, b, direction, skipped = heapq.heappop(self.queue)
            if self.partners[0][a] is not None or self.partners[1][b] is not None:
                continue
            progress.stop_if_cancelled()
            score = self._score(a, b, direction, skipped)  # its neighbours may have paired since
            if score >= -negated:
                self._pair(a, b)
                self._look_around(a, b)
            elif score >= _LEAST:
                heapq.heappush(self.queue, (waits, -score, a, b, direction, skipped))

    def _pair(self, a: int, b: int) -> None:
        self.partners[0][a], self.partners[1][b] = b, a

    def _look_around(self, a: int, b: int) -> None:
        for direction in (UP, DOWN):
            ours = self._next(0, a, direction)
            if not ours or not (theirs := self._next(1, b, direction)):
                continue
            for left, right in self._groups(lambda c, v: c.kinds[v], ours, theirs):
                if len(left) * len(right) <= _MOST_RIVALS:
                    self._offer(itertools.product(left, right), direction)
                elif direction == UP:  # such as the pieces of a concatenation
                    slots = {theirs[v]: v for v in right}
                    for v in left:
                        if ours[v] >= 0 and ours[v] in slots:
                            self._offer([(v, slots[ours[v]])], direction)
            is_edited = self.a.near[direction, a, 2] != self.b.near[direction, b, 2]
            if is_edited or len(ours) != len(theirs):
                self._step_over(*self._unlike(ours, theirs, direction), direction)

    def _unlike(self, ours: dict[int, int], theirs: dict[int, int], direction: int) -> Rivals:
        """Drop the neighbours that have a match, as a search past them finds the next layer."""
        left, right = (
            {v: (c.kinds[v], slot, c.near.item(direction, v, 0)) for v, slot in own.items()}
            for c, own in ((self.a, ours), (self.b, theirs))
        )
        both = set(left.values()) & set(right.values())
        return [v for v in left if left[v] not in both], [v for v in right if right[v] not in both]

    def _step_over(self, ours: Iterable[int], theirs: Iterable[int], direction: int) -> None:
        """Offer as pairs the nearest vertices from which both graphs continue alike."""
        nearest: list[dict[Hashable, tuple[int, int]]] = [{}, {}]
        for side, (context, start) in enumerate([(self.a, ours), (self.b, theirs)]):
            found = [(vertex, 0) for vertex in itertools.islice(start, _MOST_SKIPPED)]
            seen = {vertex for vertex, _ in found}
            for vertex, distance in found:
                for column in (0, 2):
                    key = (context.kinds[vertex], context.near.item(direction, vertex, column))
                    nearest[side].setdefault(key, (vertex, distance))
                if len(found) + len(context.links[direction][vertex]) <= _MOST_SKIPPED:
                    beyond = [v for v in self._next(side, vertex, direction) if v not in seen]
                    found += [(other, distance + 1) for other in beyond]
                    seen.update(beyond)
        both = {
            (far + nearest[1][key][1], a, nearest[1][key][0])
            for key, (a, far) in nearest[0].items()
            if key in nearest[1]
        }
        jumps = sorted(jump for jump in both if jump[0])[:_MOST_RIVALS]
        for skipped, a, b in jumps:
            if skipped <= jumps[0][0] + 1:  # any further could be in the next layer
                self._offer([(a, b)], direction, skipped)

    def _offer(
        self, rivals: Iterable[Pair], direction: int, skipped: int = 0, waits: bool = False
    ) -> None:
        scores = {pair: self._score(*pair, direction, skipped) for pair in rivals}
        for (a, b), score in scores.items():
            if score >= _LEAST:
                # A tie waits, since another edge may settle it.
                tied = any(s >= score and (x == a) != (y == b) for (x, y), s in scores.items())
                heapq.heappush(self.queue, (waits or tied, -score, a, b, direction, skipped))

    def _score(self, a: int, b: int, direction: int, skipped: int) -> float:
        alike = (self.a.near[:, a] == self.b.near[:, b]).tolist()
        score = sum(alike[direction]) + _BEHIND * sum(alike[1 - direction])
        score += _SKIPPED * min(skipped, 2 * DEPTH)
        score += _SAME_LABEL * (self.a.labels[a] == self.b.labels[b])
        score += _SAME_SOURCE * self._same_source(a, b)
        conflicts = 0
        for way in (UP, DOWN):
            score += _SAME_WHOLE * (self.a.whole[way][a] == self.b.whole[way][b])
            ours, theirs = self.a.links[way][a], self.b.links[way][b]
            if len(ours) + len(theirs) > 2 * _MOST_NEIGHBOURS:
                continue
            partners, others = self.partners
            left = {(partners[v], slot) for v, slot, _ in ours if partners[v] is not None}
            right = {(v, slot) for v, slot, _ in theirs if others[v] is not None}
            score += _NEIGHBOUR * len(left & right)
            if left != right:
                only, others_only = {v for v, _ in left - right}, {v for v, _ in right - left}
                score += _OTHER_SLOT * len(only & others_only)
                score += _STRANGER * len(only ^ others_only)
                common = {v for v, _ in left} & {v for v, _ in right}
                conflicts += bool(only and others_only and not common)
        return 0 if conflicts == 2 else score  # both ends differ, so it is somewhere else

    def _same_source(self, a: int, b: int) -> bool:
        return self.graphs[0][a].source == self.graphs[1][b].source

    def _next(self, side: int, vertex: int, direction: int) -> dict[int, int]:
        """Return a vertex's unpaired neighbours, each with its operand's slot."""
        links, partners = (self.a, self.b)[side].links[direction][vertex], self.partners[side]
        return {other: slot for other, slot, _ in links if partners[other] is None}

    def _free(self, side: int, vertices: Iterable[int]) -> Iterator[int]:
        return (vertex for vertex in vertices if self.partners[side][vertex] is None)

    def _groups(self, key: Key, ours: Iterable[int], theirs: Iterable[int]) -> list[Rivals]:
        groups: dict[Hashable, Rivals] = {}
        for vertex in ours:
            groups.setdefault(key(self.a, vertex), ([], []))[0].append(vertex)
        for vertex in theirs:
            if group := groups.get(key(self.b, vertex)):
                group[1].append(vertex)
        return [group for group in groups.values() if group[1]]


def _unique(hashes: list[int]) -> dict[int, int]:
    counts = collections.Counter(hashes)
    return {key: at for at, key in enumerate(hashes) if counts[key] == 1}


def _lasting_names(before: Graph, after: Graph) -> set[str]:
    """Return the inputs' names that mean the same in both graphs.

    A layer that is put in renumbers those behind it, so that `net[2].weight` is then another's.
    """
    families: dict[str, tuple[dict[str, str], ...]] = collections.defaultdict(lambda: ({}, {}))
    for side, graph in enumerate((before, after)):
        for vertex in graph:
            if vertex.name:
                families[re.sub(r"\d+", "", vertex.name)][side][vertex.name] = vertex.result
    names: set[str] = set()
    for old, new in families.values():
        is_extended = old.items() <= new.items() or new.items() <= old.items()
        names |= old.keys() & new.keys() if old.keys() == new.keys() or is_extended else set()
    return names
