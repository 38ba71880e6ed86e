"""This module holds what `%sparse --bench` measured, the advice that follows, and their table."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelext.model.sparse.figures import Bar
from kernelext.support.wording import count, duration

PRODUCTS = ("matvec", "matmat")
_NOISE = 1.1  # a smaller gain is no reason to convert


@dataclass(frozen=True)
class Timing:
    """A Timing has one format's medians in seconds. Where one is None, `skipped` says why."""

    format: str
    conversion: float | None = None  # from the array as given, for which it is 0
    matvec: float | None = None
    matmat: float | None = None
    skipped: str = ""


@dataclass(frozen=True)
class Recommendation:
    product: str  # "matvec" or "matmat"
    format: str
    speedup: float | None  # over the array as given; None if that has no time
    pays_after: int | None  # products; None if there is nothing to convert, or to compare with


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[Bar]]  # in a short row, the last cell spans the rest
    notes: list[str]


@dataclass(frozen=True)
class Measured:
    where: str  # the framework and the device
    columns: int  # of the dense matrix in `matmat`
    timings: tuple[Timing, ...]  # the array as given comes first

    @property
    def recommendations(self) -> tuple[Recommendation, ...]:
        return tuple(filter(None, map(self._recommend, PRODUCTS)))

    def table(self) -> Table:
        rows, notes = [], [self._advice(each) for each in self.recommendations]
        for timing in self.timings:
            own = timing is self.timings[0]
            row = [Bar("", None, timing.format + " (as given)" * own)]
            if timing.matvec is None and timing.matmat is None:
                rows.append([*row, Bar("skipped", None, timing.skipped)])
                continue
            row += [self._bar(timing, product) for product in PRODUCTS]
            rows.append([*row, Bar("", None, "" if own else duration(timing.conversion or 0))])
            notes += [f"{timing.format}: {timing.skipped}"] * bool(timing.skipped)
        head = ["format", "A @ vector", f"A @ {self.columns} columns", "to convert"]
        return Table(f"Median times in {self.where}", head, rows, notes)

    def _times(self, product: str) -> dict[Timing, float]:
        return {t: time for t in self.timings if (time := getattr(t, product)) is not None}

    def _recommend(self, product: str) -> Recommendation | None:
        times, own = self._times(product), self.timings[0]
        if not times:
            return None
        best = min(times, key=times.__getitem__)
        if own not in times:
            return Recommendation(product, best.format, None, None)
        if times[own] < _NOISE * times[best]:
            return Recommendation(product, own.format, 1.0, None)
        products = math.floor((best.conversion or 0) / (times[own] - times[best])) + 1
        return Recommendation(product, best.format, times[own] / times[best], products)

    def _advice(self, advice: Recommendation) -> str:
        start = "For vectors" if advice.product == "matvec" else f"For {self.columns} columns"
        if advice.speedup is None:
            return f"{start}, convert to {advice.format}, the fastest that was timed."
        if advice.pays_after is None:
            return f"{start}, keep {advice.format}: nothing timed was over 10% faster."
        speedup = f"{advice.speedup:,.{int(advice.speedup < 10)}f}"
        return (
            f"{start}, convert to {advice.format}: it is {speedup} times as fast, "
            f"which pays after {count(advice.pays_after, 'product')}."
        )

    def _bar(self, timing: Timing, product: str) -> Bar:
        times = self._times(product)
        if timing not in times:
            return Bar("", None, "none")
        usual = times.get(self.timings[0], min(times.values()))
        # What is far slower than the array as given runs off the scale.
        most = max(time for time in times.values() if time <= 4 * usual)
        chosen = self._recommend(product)
        label = "best" if chosen and chosen.format == timing.format else ""
        return Bar(label, min(2, times[timing] / most), duration(times[timing]))
