"""This module describes the graphs that lazy tensors compile for one run of a cell."""

from dataclasses import dataclass

from kernelext.model.source import Frame
from kernelext.model.stage import Stage


@dataclass(frozen=True)
class LazyGraph:
    hash: str
    line: int | None  # where the graph was ended; None at the end of the cell
    reason: str
    reused: bool | None  # whether a second step runs it from the cache; None if that step failed
    frame: Frame | None = None  # the innermost file and line of the cut, which may be in a helper


@dataclass(frozen=True, repr=False)
class LazyStage(Stage):
    graphs: tuple[LazyGraph, ...] = ()
