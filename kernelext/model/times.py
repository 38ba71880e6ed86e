"""Where a profiler saw the time of one compiled run go."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Times:
    """In seconds."""

    kernels: tuple[float, ...]  # for each of a trace's kernels, all of its calls together
    unattributed: float  # the rest of the run

    @property
    def total(self) -> float:
        return sum(self.kernels) + self.unattributed
