"""This module describes a program's FLOPs and bytes by line, and its memory as it runs."""

from dataclasses import dataclass, field
from typing import Any

from kernelext.model.saved import Saved
from kernelext.model.source import Origin
from kernelext.support import slots


@dataclass(frozen=True)
class LineCost:
    line: int | None
    flops: int
    nbytes: int  # read and written, if each operation were a kernel of its own
    origins: tuple[Origin, ...] = field(repr=False)


@dataclass(frozen=True)
class Memory:
    """Memory is what is alive if nothing is fused, and each array is freed after its last use."""

    peak: int
    line: int | None  # of the peak
    inputs: int  # the bytes that the notebook holds throughout
    alive: tuple[Saved, ...] = field(repr=False)  # at the peak, largest first
    curve: tuple[int, ...] = field(repr=False)  # bytes at each operation
    origins: tuple[tuple[Origin, ...], ...] = field(repr=False)  # of each operation

    def plot(self, ax: Any = None) -> Any:
        """Draw the bytes that are alive at each operation, and return the matplotlib axes."""
        return slots.views().plot(self, ax)


@dataclass(frozen=True)
class Costs:
    flops: int
    nbytes: int
    lines: tuple[LineCost, ...] = field(repr=False)
    uncounted: tuple[str, ...]  # what makes `flops` a lower bound
    memory: Memory
    work: dict[int, float] = field(repr=False)  # by origin id: bytes, plus FLOPs scaled to bytes
