"""This module times a call on any device. `%%bench` and `%sparse --bench` both use it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelext.support import progress


class Sample(NamedTuple):
    """A Sample holds the seconds that one run took."""

    total: float  # from the call until the device is done
    dispatch: float  # until the call returns
    device: float  # by the device's own clock, or zero if it has none


@dataclass(frozen=True)
class Timer:
    call: Callable[[], Any]
    wait: Callable[[Any], object]  # blocks until the device is done, given what `call` returned
    prepare: Callable[[], object] = lambda: None  # runs before each call, and isn't timed
    device_seconds: Callable[[], float] | None = None  # reads the device's clock for the last run

    def once(self) -> Sample:
        progress.stop_if_cancelled()
        self.prepare()
        start = time.perf_counter()
        outputs = self.call()
        returned = time.perf_counter()
        self.wait(outputs)
        del outputs  # freeing is part of a run, as it is for timeit
        end = time.perf_counter()
        on_device = self.device_seconds() if self.device_seconds else 0.0
        return Sample(end - start, returned - start, on_device)

    def warm_up(self, seconds: float = 0.0) -> None:
        self.repeat(seconds, fewest=1)

    def repeat(self, seconds: float, fewest: int, most_seconds: float = math.inf) -> list[Sample]:
        """Run for `seconds` and `fewest` times or more, but start no run after `most_seconds`."""
        start, samples = time.perf_counter(), []
        while True:
            samples.append(self.once())
            spent = time.perf_counter() - start
            if spent >= most_seconds or (spent >= seconds and len(samples) >= fewest):
                return samples
