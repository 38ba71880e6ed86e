"""This module defines the result of `%%check`, which compares targets' kernels with eager."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelext.model.result import Result
from kernelext.model.source import Finding, Source
from kernelext.model.stage import Kernel
from kernelext.support import slots

Number = bool | int | float | complex


@dataclass(frozen=True)
class Mismatch:
    """A Mismatch says how one array differs from eager's, and gives its worst element."""

    output: str  # "y", "grad w", "x (in place)"
    shape: tuple[int, ...]
    dtype: str
    count: int  # of elements that are wrong
    index: tuple[int, ...]
    got: Number
    expected: Number  # eager's
    exact: Number | None  # eager's in float64, if the program can run in that
    # The array in bins, its last axis across: the largest error of a wrong element in each, or 0.
    errors: np.ndarray = field(repr=False, compare=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw where the errors lie, and return the matplotlib figure."""
        return slots.views().plot(self, ax)


@dataclass(frozen=True, repr=False)
class CheckRow:
    """A CheckRow says how one target's results compared with eager's."""

    target: str
    status: str  # "match", "mismatch", "undefined" or "unavailable"
    emulated: bool = False
    kernels_run: int = 0  # launches of generated kernels
    max_abs_error: float | None = None
    line: int | None = None
    message: str = ""
    library_calls: int = 0  # under emulation, the CPU's operators stand in for these
    compared: tuple[str, ...] = ()  # the arrays' labels
    kernel: Kernel | None = None  # the first that diverges
    kernel_lines: tuple[int, ...] = ()  # the lines of that kernel's text that are at fault
    mismatch: Mismatch | None = None
    script: str | None = None  # reproduces the fault with the framework alone
    own_kernels: tuple[str, ...] = ()  # the names of the hand-written kernels that ran
    against: str = "eager"  # what `mismatch.expected` comes from

    def __repr__(self) -> str:
        emulated, line = ", emulated" * self.emulated, f", line {self.line}" * bool(self.line)
        return f"CheckRow({self.target}: {self.status}{emulated}{line})"


@dataclass(frozen=True, repr=False)
class Check(Result):
    framework: str
    rows: tuple[CheckRow, ...]
    findings: tuple[Finding, ...]
    sources: tuple[Source, ...]
    as_text: bool = field(default=False, compare=False)
    host: str | None = None  # the engine's machine, under `--on`

    @property
    def ok(self) -> bool:
        """Say whether at least one target ran, and every one that ran matches."""
        return {row.status for row in self.rows} - {"unavailable"} == {"match"}

    def __repr__(self) -> str:
        return f"Check({', '.join(f'{row.target}: {row.status}' for row in self.rows)})"
