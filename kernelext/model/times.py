"""This module describes where a profiler saw the time of one compiled run go, in seconds."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelext.model.stage import Kernel


@dataclass(frozen=True)
class Times:
    kernels: tuple[float, ...]  # for each of a trace's kernels, all of its calls together
    unattributed: float  # the rest of the run

    @property
    def total(self) -> float:
        return sum(self.kernels) + self.unattributed

    def by_origin(self, kernels: Iterable[Kernel], work: Mapping[int, float]) -> dict[int, float]:
        """Share each kernel's time among its operations by work, as no profiler sees inside it."""
        seconds: dict[int, float] = collections.defaultdict(float)
        for kernel, time in zip(kernels, self.kernels, strict=True):
            weights = {origin.id: work.get(origin.id, 0) + 1 for origin in kernel.origins}
            total = sum(weights.values())
            for origin, weight in weights.items():
                seconds[origin] += time * weight / total
        return dict(seconds)
