"""Where a profiler saw the time of one compiled run go."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass

from kernelext.model.stage import Kernel


@dataclass(frozen=True)
class Times:
    """In seconds."""

    kernels: tuple[float, ...]  # for each of a trace's kernels, all of its calls together
    unattributed: float  # the rest of the run

    @property
    def total(self) -> float:
        return sum(self.kernels) + self.unattributed

    def by_origin(self, kernels: Iterable[Kernel]) -> dict[int, float]:
        """A profiler can't see inside a kernel, so the operations that it fuses share its time."""
        seconds: dict[int, float] = collections.defaultdict(float)
        for kernel, time in zip(kernels, self.kernels, strict=True):
            for origin in kernel.origins:
                seconds[origin.id] += time / len(kernel.origins)
        return dict(seconds)
