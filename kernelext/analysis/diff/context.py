"""This module hashes what lies upstream and downstream of each vertex."""

from collections.abc import Hashable, Mapping

import numpy as np

from kernelext.analysis.diff.dataflow import Graph

DEPTH = 4
UP, DOWN = 0, 1


class Context:
    """A vertex's kind is its operation and any shared name. Its label adds settings and type."""

    def __init__(self, graph: Graph, numbers: Mapping[Hashable, int], shared: set[str]) -> None:
        own = [vertex.name if vertex.name in shared else None for vertex in graph]
        self.kinds = [
            numbers[v.node.op, v.function, v.node.backward and v.is_operation, name]
            for v, name in zip(graph, own, strict=True)
        ]
        self.labels = [
            numbers[kind, v.result, *sorted(v.settings)]
            for v, kind in zip(graph, self.kinds, strict=True)
        ]
        self.links = ([v.inputs for v in graph], [v.users for v in graph])
        # By direction and vertex, this is a hash of the vertex and all that lies that way.
        self.whole = (self._whole(UP), self._whole(DOWN))
        # By direction and vertex, these hash the kinds within 1 to DEPTH steps, then the labels.
        self.near = self._near()

    def _whole(self, direction: int) -> list[int]:
        hashes, links = list(self.labels), self.links[direction]
        for at in range(len(links)) if direction == UP else reversed(range(len(links))):
            beyond = sorted([(hashes[other], slot + 2, out) for other, slot, out in links[at]])
            hashes[at] = hash((hashes[at], *beyond))
        return hashes

    def heights(self, direction: int) -> list[int]:
        """Return the length of the longest path from each vertex in this direction."""
        links = self.links[direction]
        heights = [0] * len(links)
        for at in range(len(links)) if direction == UP else reversed(range(len(links))):
            heights[at] = max([heights[other] + 1 for other, _, _ in links[at]], default=0)
        return heights

    def _near(self) -> np.ndarray:
        flat = [n for at, links in enumerate(self.links[UP]) for link in links for n in (at, *link)]
        users, producers, slots, outputs = np.array(flat, np.int64).reshape(-1, 4).T
        ports = _mixed((slots + 3 + (outputs << 32)).astype(np.uint64))
        near = np.zeros((2, len(self.kinds), 2 * DEPTH), np.uint64)
        for direction, (here, there) in enumerate([(users, producers), (producers, users)]):
            for first, own in ((0, self.kinds), (DEPTH, self.labels)):
                step = _mixed(np.array(own, np.uint64)[there] + ports)
                hashes = np.zeros(len(own), np.uint64)
                for depth in range(DEPTH):
                    beyond, hashes = _mixed(hashes[there] + step), np.zeros_like(hashes)
                    np.add.at(hashes, here, beyond)
                    near[direction, :, first + depth] = hashes
        return near


def _mixed(x: np.ndarray) -> np.ndarray:
    """Scramble hashes with SplitMix64's finaliser, so that their sum stands for their multiset."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
