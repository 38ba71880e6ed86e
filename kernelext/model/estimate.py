"""This module describes an estimate of a run's time and memory, and the plan that it comes from."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kernelext.model.graph import Value
from kernelext.model.source import FromSource, Origin
from kernelext.model.stage import Kernel
from kernelext.support.wording import in_memory, rough_time

KINDS = ("weights", "gradients", "optimizer", "activations", "other")
TIGHT = 0.9  # of a card's memory. The driver and the allocator's gaps may take the rest.
Launcher = Literal["eager", "inductor", "cuda graph", "xla"]


@dataclass(frozen=True)
class Step:
    """A Step is one launch, in the order in which a run of the cell makes them."""

    kernel: Kernel  # as this one place calls it, with only this place's origins
    row: int | None  # its index in `Trace.kernels`, if it is among them
    launcher: Launcher
    runs: int = 1  # how often one of XLA's loops repeats it
    views: int = 0  # the eager operators since the last step that launched nothing
    graph_inputs: int | None = None  # if it is a compiled graph's first launch, that graph's
    waits: bool = False  # whether the host has waited for the device since the last step
    stream: Hashable = 0  # a step on any other stream can run beside those on this one
    after: tuple[int, ...] = ()  # the places of earlier steps that must have ended


@dataclass(frozen=True)
class Arrays(FromSource):
    """Arrays are alike, and alive at the peak, as the same activation of each layer is."""

    name: str  # a variable of the notebook, or the module that computes them; it may be empty
    kind: str  # one of KINDS
    nbytes: int  # of them all
    count: int = 1
    value: Value | None = None  # their shape and dtype, if they share them
    origins: tuple[Origin, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Plan:
    """A Plan is what a back end knows about one run of a cell on one device."""

    steps: Sequence[Step]
    alive: Sequence[Arrays]  # each array at the peak
    peak_origins: tuple[Origin, ...]
    work: Mapping[int, float]  # what each origin weighs, where several share a launch
    gaps: tuple[str, ...] = ()  # what makes both the time and the memory lower bounds
    time_gaps: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_over_default: bool = False  # as an Estimate has it


@dataclass(frozen=True, repr=False)
class Estimate:
    """An Estimate is one run's time and memory on a target. Nothing in it was measured there.

    If there are `gaps`, `seconds` is a lower bound and `high` is infinite. A target with no time
    model, such as the CPU, has None for its times, and `basis` says why.
    """

    seconds: float | None
    low: float | None
    high: float | None
    bound: str | None  # "memory", "arithmetic", "launches" or "communication"
    kernels: tuple[float, ...]  # seconds for each of `Trace.kernels`, all of its calls together
    lines: dict[int | None, float]  # seconds by the cell's line, with None for work that has none
    peak_bytes: int
    capacity: int | None
    fits: bool | None  # None if the peak is only a lower bound, and that much fits
    memory: dict[str, int]  # the peak by kind
    basis: str
    gaps: tuple[str, ...] = ()  # what isn't counted
    peak_is_whole: bool = True  # False if a gap makes the peak a lower bound too
    peak_line: int | None = None
    largest: tuple[Arrays, ...] = ()  # at the peak, the largest first
    modules: dict[str, float] = field(default_factory=dict)  # seconds, with their submodules'
    module_bytes: dict[str, int] = field(default_factory=dict)  # at the peak, without submodules'
    bounds: dict[str, float] = field(default_factory=dict)  # seconds by what limits them
    by_origin: dict[int, float] = field(default_factory=dict)  # seconds by an origin's id
    shortfall: str | None = None  # if it doesn't fit, a sentence on what is largest
    unmodelled: tuple[int, ...] = ()  # those of `kernels` that count only their launch and bytes
    peak_origins: tuple[Origin, ...] = ()  # the operations that are running at the peak
    running: tuple[float, ...] = ()  # the part of each of `kernels` that is no wait for the host
    is_over_default: bool = False  # it fits only if JAX may take more of the card than by default

    @property
    def waiting(self) -> float:
        """Return the seconds of `kernels` in which the device only waits for the host."""
        return sum(self.kernels) - sum(self.running or self.kernels)

    def at_least(self, index: int) -> float | None:
        """Return the least that a kernel with no time model takes, and None for any other."""
        if index not in self.unmodelled or not (self.seconds and self.low):
            return None
        return (self.running or self.kernels)[index] * self.low / self.seconds

    @property
    def is_tight(self) -> bool:
        """Say whether it fits with less than a tenth of the device's memory to spare."""
        return self.capacity is not None and TIGHT < self.peak_bytes / self.capacity <= 1

    def __repr__(self) -> str:
        return f"Estimate({' · '.join(filter(None, (time_words(self), memory_words(self))))})"


def time_words(estimate: Estimate, with_bound: bool = True) -> str:
    """Return words such as "about 38 ms (33 to 46), bound by arithmetic", or none if no time."""
    seconds, low, high = estimate.seconds, estimate.low, estimate.high
    if seconds is None or low is None or high is None:
        return ""
    if not (seconds or estimate.gaps):
        return "no time on the device"
    if estimate.gaps:
        return f"at least {rough_time(low)}" if low else "time unknown"
    words = f"about {rough_time(seconds, low, high)}"
    return words + f", bound by {estimate.bound}" * bool(with_bound and estimate.bound)


def memory_words(estimate: Estimate) -> str:
    """Return words such as "21 of 22 GiB: tight"."""
    words = "at least " * (not estimate.peak_is_whole) + in_memory(estimate.peak_bytes)
    has_room = estimate.fits is not False and not estimate.is_tight
    if estimate.capacity is None or (estimate.seconds is None and has_room):
        return f"{words} at the peak"
    whole = in_memory(estimate.capacity)
    if words[-3:] == whole[-3:]:
        words = words[:-4]
    verdict = ": doesn't fit" if estimate.fits is False else ": tight" * estimate.is_tight
    if estimate.is_over_default:
        verdict += f"{',' if verdict else ':'} over JAX's 75% limit"
    verdict = ": may not fit" if estimate.fits is None else verdict
    return f"{words} of {whole}{verdict}"
