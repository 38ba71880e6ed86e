"""This module says what each framework provides so that a cell can be timed."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.model import Finding, Trace
from kernelext.model.bench import Peaks

NEGLIGIBLE = 0.1  # the share of a cell's work that compiling may drop without a finding
UNUSED = (
    "No output needs this line's result, so {} drops the work and only eager runs it. Name the "
    "result with --returns."
)
NO_GPU_EVENTS = (
    "The profiler saw nothing on the GPU. Its tracing library may be missing or not permitted, "
    "or in use by the other framework."
)


class ProfiledRun(NamedTuple):
    seconds: float
    launches: list[tuple[str, float]]  # each one's name and seconds, in order


@dataclass
class Subject:
    """A Subject is a cell that is ready to be run many times, in one mode on one device."""

    call: Callable[[], Any]
    wait: Callable[[Any], object]  # for the device, given what `call` returned
    has_changed: Callable[[], bool]  # whether a run has changed what the next would read
    reset: Callable[[], None]
    asynchronous: bool
    compiling: Callable[[], float]  # the seconds spent on that so far
    device_seconds: Callable[[], float] | None = None  # of the last run, by the device's clock
    peak_bytes: Callable[["Subject"], int | None] | None = None
    profile: Callable[["Subject", int], list[ProfiledRun]] | None = None
    threads: int | None = None
    in_place: bool = False  # known after the first run

    def prepare(self) -> None:
        """Put back what the last run changed. This is called before each run, off the clock."""
        if self.in_place:
            self.reset()


class Cell(Protocol):
    """A Cell is the user's cell on one device, which can be timed in each mode."""

    program: Program
    device: str
    findings: list[Finding]

    def subject(self, mode: str) -> contextlib.AbstractContextManager[Subject]:
        """Ready the cell for one mode. The notebook is as it was once the block ends."""

    def trace(self) -> Trace: ...

    def launch_order(self, trace: Trace) -> dict[str, list[int]]:
        """For each name that the profiler uses, list the index of each launch's kernel."""

    def peaks(self) -> Peaks | None: ...


class Start:
    """A Start holds the notebook's state that each timed run starts from."""

    def __init__(self, program: Program, findings: list[Finding]) -> None:
        self.reach = Reach.of(program)
        self._snapshot = Snapshot(self.reach, findings)
        self._snapshot.save_values()
        self.restore = self._snapshot.restore
        self.mark()

    def mark(self) -> None:
        self._held = self._holding()

    def has_changed(self) -> bool:
        """Say whether any name, attribute, container or array has changed since the mark."""
        now = self._holding()
        is_rebound = len(now) != len(self._held) or any(map(operator.is_not, now, self._held))
        return is_rebound or bool(self.reach.changed_in_bulk() or self._snapshot.changed_arrays())

    def _holding(self) -> list[Any]:
        return [value for holder in self.reach.holders for value in holder.values()]


@contextlib.contextmanager
def starting(program: Program, findings: list[Finding]) -> Iterator[Start]:
    start = Start(program, findings)
    try:
        yield start
    finally:
        start.restore()


def target_of(device: str) -> str:
    kind = device.partition(":")[0]
    return "metal" if kind == "mps" else kind
