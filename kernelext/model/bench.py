"""This module defines the result of `%%bench`. Times are in seconds."""

from dataclasses import dataclass, field
from typing import Any

from kernelext.model.estimate import Estimate
from kernelext.model.result import Result
from kernelext.model.source import Finding
from kernelext.model.stage import Kernel
from kernelext.model.times import Times
from kernelext.model.trace import Trace
from kernelext.support import slots

NOISY = 0.1  # the interquartile range over the median, as in torch.utils.benchmark


@dataclass(frozen=True, repr=False)
class BenchRow:
    """A BenchRow is the timing of one way to run the cell. `mode` is "eager" or "compiled"."""

    mode: str
    device: str
    median: float  # from the call until the device is done
    quartiles: tuple[float, float]  # the lower and the upper
    runs: int
    compile_seconds: float
    dispatch: float | None = None  # until the call returns, if the device then goes on working
    execution: float | None = None  # between two CUDA events, or the kernels' share of `median`
    peak_bytes: int | None = None  # beyond the inputs
    threads: int | None = None
    value: Any = None  # of the swept variable
    estimate: Estimate | None = None  # of a compiled run on a GPU, to set beside what was measured

    @property
    def spread(self) -> float:
        """Return the interquartile range."""
        return self.quartiles[1] - self.quartiles[0]

    @property
    def is_noisy(self) -> bool:
        return self.spread > NOISY * self.median

    def __repr__(self) -> str:
        value = f", {self.value!r}" * (self.value is not None)
        return f"BenchRow({self.mode} on {self.device}{value})"


@dataclass(frozen=True)
class Peaks:
    """Peaks are the most FLOPs and bytes per second that a device was measured to reach."""

    flops: float
    bytes: float
    dtype: str  # of the matrix product that measured `flops`

    @property
    def ridge(self) -> float:
        """Return the FLOPs per byte below which memory is the limit."""
        return self.flops / self.bytes


@dataclass(frozen=True)
class KernelTime:
    """A KernelTime is the time that all of one kernel's launches took in one run."""

    kernel: Kernel
    seconds: float
    launches: int

    @property
    def intensity(self) -> float | None:
        """Return the kernel's FLOPs per byte moved."""
        moved = (self.kernel.bytes_read or 0) + (self.kernel.bytes_written or 0)
        return self.kernel.flops / moved if moved and self.kernel.flops is not None else None

    @property
    def flops_per_second(self) -> float:
        return (self.kernel.flops or 0) * self.launches / self.seconds

    @property
    def bytes_per_second(self) -> float:
        moved = (self.kernel.bytes_read or 0) + (self.kernel.bytes_written or 0)
        return moved * self.launches / self.seconds


@dataclass(frozen=True, repr=False)
class Profile:
    """A Profile says where a compiled run's time went on one device."""

    device: str
    trace: Trace
    kernels: tuple[KernelTime, ...]  # those that were seen to run, the slowest first
    unattributed: float
    peaks: Peaks | None

    @property
    def total(self) -> float:
        return sum(each.seconds for each in self.kernels) + self.unattributed

    @property
    def lines(self) -> dict[int | None, float]:
        """Return seconds by line, with None for no line. Lines share a kernel's time by work."""
        kernels = [each.kernel for each in self.kernels]
        times = Times(tuple(each.seconds for each in self.kernels), self.unattributed)
        return times.by_line(kernels, times.by_origin(kernels, self.trace.costs.work))

    def contradicts(self, row: BenchRow) -> bool:
        """Say whether the timed runs were far slower than these, though a profiler only adds."""
        return row.device == self.device and row.quartiles[0] > 2 * self.total

    def bound(self, timed: KernelTime) -> str | None:
        """Return what limits a kernel's speed on the roofline: "memory" or "arithmetic"."""
        if self.peaks is None or timed.intensity is None:
            return None
        return "memory" if timed.intensity < self.peaks.ridge else "arithmetic"

    def plot(self, ax: Any = None) -> Any:
        """Draw the roofline, and return the matplotlib figure."""
        return slots.views().plot(self, ax)

    def __repr__(self) -> str:
        return f"Profile({self.device})"


@dataclass(frozen=True, repr=False)
class Bench(Result):
    framework: str
    rows: tuple[BenchRow, ...]
    findings: tuple[Finding, ...]
    traces: tuple[Trace, ...] = ()  # one for each device on which the cell compiled
    profiles: tuple[Profile, ...] = ()
    swept: str | None = None  # the name of the variable that --sweep varied
    as_text: bool = field(default=False, compare=False)
    host: str | None = None  # the engine's machine, under `--on`

    @property
    def trace(self) -> Trace | None:
        """Return the trace for the first device and, in a sweep, the last value."""
        return next(iter(self.traces), None)

    @property
    def profile(self) -> Profile | None:
        return next(iter(self.profiles), None)

    def plot(self, ax: Any = None) -> Any:
        """Draw a sweep's curves, and return the matplotlib figure."""
        return slots.views().plot(self, ax)

    def __repr__(self) -> str:
        modes = " and ".join(dict.fromkeys(row.mode for row in self.rows))
        devices = ", ".join(dict.fromkeys(row.device for row in self.rows))
        values = ", ".join(dict.fromkeys(repr(row.value) for row in self.rows))
        swept = f"; {self.swept} = {values}" * bool(self.swept)
        return f"Bench({self.framework}: {modes} on {devices}{swept})"
