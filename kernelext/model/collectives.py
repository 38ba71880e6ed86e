"""This module describes the communication between devices in a sharded program."""

from dataclasses import dataclass, field

from kernelext.model.graph import Value
from kernelext.model.source import FromSource, Origin, innermost_line
from kernelext.model.stage import Stage


@dataclass(frozen=True)
class Collective(FromSource):
    kind: str  # "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"
    nbytes: int  # on one device, in one run: its operands or its results, whichever are larger
    group_size: int  # how many devices communicate with each other
    cause: str  # what XLA says it is for, such as "dot_general, psum" or "input x"; or ""
    runs: int | None = 1  # the trip counts of the loops around it; None if XLA doesn't know
    name: str = field(default="", repr=False)  # in the `hlo` stage
    results: tuple[Value, ...] = field(default=(), repr=False)
    origins: tuple[Origin, ...] = field(default=(), repr=False)

    @property
    def line(self) -> int | None:
        return innermost_line(self.origins)


@dataclass(frozen=True, repr=False)
class CollectivesStage(Stage):
    values: tuple[Collective, ...] = ()
