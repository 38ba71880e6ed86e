"""This module tells which forward operation a backward one comes from, while both are running."""

import bisect
from typing import Generic, TypeVar

from kernelext.backends.torch import hooks

T = TypeVar("T")


class Lineage(Generic[T]):
    """A Lineage relies on the numbers that autograd gives its nodes, so keep to one thread."""

    def __init__(self) -> None:
        hooks.TRANSFORMS.require()
        self._counts: list[int] = []
        self._sources: list[T] = []

    def source(self, forward: T) -> tuple[T, bool]:
        """Return the present operation's source, and whether it is backward. Call it for each."""
        running = hooks._current_autograd_node()
        if running and self._sources:
            made = bisect.bisect_right(self._counts, running._sequence_nr())
            # The node that adds to a `.grad` has no number, and belongs with what came before it.
            forward = self._sources[min(made, len(self._sources) - 1)]
        self._counts.append(hooks._get_sequence_nr())
        self._sources.append(forward)
        return forward, bool(running)

    def replace_last(self, forward: T) -> None:
        self._sources[-1] = forward
