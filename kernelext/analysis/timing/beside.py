"""This module times the steps that run beside the main stream, such as FSDP's collectives."""

from collections.abc import Hashable, Iterable

from kernelext.model.estimate import Step


class Beside:
    """Such a step adds to a run's time only while the main stream waits for it.

    That share is added to `seconds` and `running`, which have an entry for each step so far.
    """

    def __init__(self, seconds: list[float], running: list[float]) -> None:
        self._seconds, self._running = seconds, running
        self.ends: dict[int, float] = {}  # of every step, by its place
        # For each step of ours: when it began, and the step that it had been waiting for.
        self.spans: dict[int, tuple[float, int | None]] = {}
        self._last: dict[Hashable, int] = {}  # on each stream

    def run(self, step: Step, issued: float, seconds: float) -> None:
        at = len(self._seconds)
        earlier = [*step.after, *([self._last[step.stream]] if step.stream in self._last else [])]
        before = max(earlier, key=self.ends.__getitem__, default=None)
        start = issued if before is None else max(issued, self.ends[before])
        self.spans[at], self.ends[at] = (start, before), start + seconds
        self._last[step.stream] = at

    def wait(self, steps: Iterable[int], since: float) -> float:
        """Have the main stream wait for these steps, and return when it can go on."""
        at = max((at for at in steps if at in self.spans), key=self.ends.__getitem__, default=None)
        if at is None or self.ends[at] <= since:
            return since
        until = self.ends[at]
        # Share the wait among the chain of steps that led to this one.
        while at is not None:
            (start, before), end = self.spans[at], self.ends[at]
            before = before if before in self.spans and self.ends[before] > since else None
            self._running[at] += end - max(start, since)
            self._seconds[at] += end - (since if before is None else self.ends[before])
            at = before
        return until
