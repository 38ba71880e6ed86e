"""This module describes where the time of one run goes, in seconds, as profiled or estimated."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelext.model.source import innermost_line
from kernelext.model.stage import Kernel


@dataclass(frozen=True)
class Times:
    kernels: tuple[float, ...]  # for each of a trace's kernels, all of its calls together
    unattributed: float  # the rest of the run

    @property
    def total(self) -> float:
        return sum(self.kernels) + self.unattributed

    def by_origin(self, kernels: Sequence[Kernel], work: Mapping[int, float]) -> dict[int, float]:
        """Share each kernel's time among its operations by work, as no profiler sees inside it."""
        seconds: dict[int, float] = collections.defaultdict(float)
        # A product whose bias is added in a fused kernel does next to none of its work there.
        called = {origin.id for k in kernels if k.language == "library" for origin in k.main}
        for kernel, time in zip(kernels, self.kernels, strict=True):
            light = () if kernel.language == "library" else called
            weights = {o.id: work.get(o.id, 0) * (o.id not in light) + 1 for o in kernel.origins}
            total = sum(weights.values())
            for origin, weight in weights.items():
                seconds[origin] += time * weight / total
        return dict(seconds)

    def by_line(
        self, kernels: Sequence[Kernel], by_origin: Mapping[int, float]
    ) -> dict[int | None, float]:
        """Add up what `by_origin` gave for each of the cell's lines, with None for no line."""
        origins = {origin.id: origin for kernel in kernels for origin in kernel.origins}
        lines: dict[int | None, float] = collections.defaultdict(float)
        for at, seconds in by_origin.items():
            lines[innermost_line([origins[at]])] += seconds
        pairs = zip(kernels, self.kernels, strict=True)
        if unplaced := sum(seconds for kernel, seconds in pairs if not kernel.origins):
            lines[None] += unplaced
        return dict(sorted(lines.items(), key=lambda item: (item[0] is None, item[0])))
