"""This module stops a launch that would take too long to interpret, as soon as that is clear."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from kernelext.backends.torch.triton.call import KernelError
from kernelext.emulators.triton import places
from kernelext.support import progress

_SAMPLE = 1.0  # seconds, after which the rest is estimated from what has run
_LOOP_SHARE = 0.1  # of the limit, which one `while` loop of one program may take
T = TypeVar("T")


class Pace:
    def __init__(self, name: str, limit: float) -> None:
        self._name, self._limit = name, limit
        self._start = self._reported = time.perf_counter()

    def over(self, items: Iterable[T], count: int, noun: str) -> Iterator[T]:
        """Yield `count` programs, or turns of a `for` loop, while they can finish in time."""
        began = time.perf_counter()
        for done, item in enumerate(items):
            now = time.perf_counter()
            if done and now - began > min(_SAMPLE, self._limit):
                seconds = began - self._start + (now - began) * count / done
                if seconds > self._limit:
                    raise self._too_slow(seconds, f"{count:,} {noun}", noun != "programs")
                if noun == "programs" and now - self._reported > _SAMPLE:
                    progress.step(f"Interpreting {self._name}: program {done:,} of {count:,}")
                    self._reported = now
            yield item

    def of_while(self, turns: Iterator[int]) -> Iterator[int]:
        began, most = time.perf_counter(), self._limit * _LOOP_SHARE
        for turn in turns:
            if time.perf_counter() - began > most:
                message = (
                    f"This loop hasn't ended after {turn:,} turns and {most:g} s. "
                    f"If it does end, raise `--limit`, which is {self._limit:g} s."
                )
                raise KernelError("slow", message, places.here())
            yield turn

    def _too_slow(self, seconds: float, what: str, is_inside: bool) -> KernelError:
        about = f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"
        message = (
            f"Interpreting {what} of `{self._name}` would take about {about} s, and the limit is "
            f"{self._limit:g} s. Use smaller inputs, or pass `--limit {math.ceil(2 * seconds)}`."
        )
        return KernelError("slow", message, places.here() if is_inside else None)
