"""Tells which forward operation a backward one derives from, as both are running."""

import bisect
from typing import Generic, TypeVar

from kernelext.backends.torch import hooks

T = TypeVar("T")


class Lineage(Generic[T]):
    """Autograd numbers its nodes as it makes them, on each thread. So keep backward on this one."""

    def __init__(self) -> None:
        hooks.TRANSFORMS.require()
        self._counts: list[int] = []
        self._sources: list[T] = []

    def source(self, forward: T) -> tuple[T, bool]:
        """That of the operation at hand, and whether it is in a backward pass. Ask for each."""
        running = hooks._current_autograd_node()
        if running and self._sources:
            made = bisect.bisect_right(self._counts, running._sequence_nr())
            # The node that adds to a `.grad` has no number, and belongs with what came before it.
            forward = self._sources[min(made, len(self._sources) - 1)]
        self._counts.append(hooks._get_sequence_nr())
        self._sources.append(forward)
        return forward, bool(running)
