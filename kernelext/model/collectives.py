"""This module describes the communication between devices in a sharded program."""

from dataclasses import dataclass, field

from kernelext.model.graph import Value
from kernelext.model.source import FromSource, Origin, innermost_line
from kernelext.model.stage import Stage

CARDS_PER_MACHINE = 8  # what is assumed where nothing says otherwise


@dataclass(frozen=True)
class Collective(FromSource):
    kind: str  # "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast" and so on
    nbytes: int  # on one device, in one run: its operands or its results, whichever are larger
    group_size: int  # how many devices communicate with each other
    cause: str  # what it is for, such as "dot_general, psum" or "FSDP's weights"; or ""
    runs: int | None = 1  # the trip counts of the loops around it; None if XLA doesn't know
    name: str = field(default="", repr=False)  # in the `hlo` stage
    results: tuple[Value, ...] = field(default=(), repr=False)
    origins: tuple[Origin, ...] = field(default=(), repr=False)
    group: str = field(default="", repr=False)  # the axis of PyTorch's mesh, or "world"
    backward: bool = field(default=False, repr=False)
    per_machine: int | None = field(default=None, repr=False)  # of its group; None for all of them
    # One run's time on the target's links, with nothing hidden. It is None for the CPU.
    estimated_seconds: float | None = field(default=None, repr=False)

    @property
    def line(self) -> int | None:
        return innermost_line(self.origins)


@dataclass(frozen=True, repr=False)
class CollectivesStage(Stage):
    values: tuple[Collective, ...] = ()
