"""This module decides how often to run a cell, and says how far the times can be trusted."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelext.features.bench.subject import ProfiledRun, Subject
from kernelext.model import Finding
from kernelext.model.bench import NOISY, BenchRow
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.support.timer import Sample, Timer

WARM_SECONDS, SAMPLE_SECONDS, PROFILE_SECONDS = 0.1, 0.5, 0.2
LONG_SECONDS = 10.0  # the most that is spent on reaching FEWEST_RUNS
FEWEST_RUNS, MOST_PROFILED = 5, 9
STREAM_BYTES = 2**28  # more than a cache holds


def describe(mode: str, device: str, swept: str | None, value: Any) -> str:
    return f"{mode} on {device}" + f" at {swept}={value!r}" * bool(swept)


def measure(
    subject: Subject, mode: str, device: str, what: str, findings: list[Finding]
) -> BenchRow:
    progress.step(f"First run, {what}")
    timer = Timer(subject.call, subject.wait, subject.prepare, subject.device_seconds)
    before = subject.compiling()
    first = timer.once()
    compile_seconds, peak = subject.compiling(), None
    subject.in_place = subject.has_changed()
    compiled = compile_seconds - before
    if first.total - compiled > LONG_SECONDS:
        samples = [Sample(first.total - compiled, max(first.dispatch - compiled, 0), first.device)]
    else:
        progress.step(f"Timing {what}")
        with _repeating():
            timer.warm_up(WARM_SECONDS)
            warm = subject.compiling()
            samples = timer.repeat(SAMPLE_SECONDS, FEWEST_RUNS, LONG_SECONDS)
            if again := subject.compiling() - warm:
                message = (
                    f"{what} went on compiling, for {again / sum(s.total for s in samples):.0%} "
                    "of the time measured. Run the cell under %%recompiles to see why."
                )
                findings.append(Finding("recompile", None, message))
            peak = subject.peak_bytes(subject) if subject.peak_bytes else None
    low, median, high = np.percentile([each.total for each in samples], (25, 50, 75)).tolist()
    return BenchRow(
        mode,
        device,
        median,
        (low, high),
        len(samples),
        compile_seconds,
        statistics.median(each.dispatch for each in samples) if subject.asynchronous else None,
        statistics.median(each.device for each in samples) if subject.device_seconds else None,
        peak,
        subject.threads,
    )


def profile(subject: Subject, row: BenchRow, findings: list[Finding]) -> list[ProfiledRun]:
    progress.step(f"Profiling on {row.device}")
    try:
        if row.median > LONG_SECONDS:
            raise Unavailable("It would take another long run. Try smaller inputs.")
        if subject.profile is None:
            raise Unavailable("The framework's profiler doesn't time this device's kernels.")
        runs = min(
            max(int(PROFILE_SECONDS / row.median), 3 if row.median < 1 else 1), MOST_PROFILED
        )
        with _repeating():
            return subject.profile(subject, runs)
    except Unavailable as reason:
        message = f"There is no time per kernel on {row.device}. {reason}"
        findings.append(Finding("unavailable", None, message))
        return []


def doubts(rows: Sequence[BenchRow], swept: str | None) -> Iterator[Finding]:
    def named(chosen: list[BenchRow]) -> str:
        if len(chosen) == len(rows) > 1:
            return "every row"
        names = [describe(row.mode, row.device, swept, row.value) for row in chosen]
        return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

    if few := [row for row in rows if row.runs < FEWEST_RUNS]:
        message = (
            f"There was time for fewer than {FEWEST_RUNS} runs for {named(few)}, so the median is "
            "rough. Smaller inputs give more runs."
        )
        yield Finding("few_runs", None, message)
    if noisy := [row for row in rows if row.is_noisy]:
        message = (
            f"Runs differ by over {NOISY:.0%} of their median for {named(noisy)}. "
            "Other work on the machine is the usual cause: stop it, and run the cell again."
        )
        yield Finding("noise", None, message)


def matrix_size(on_cpu: bool, itemsize: int) -> int:
    """Return the size of the product that measures peak FLOP/s. CPUs may emulate 16-bit floats."""
    return (1024 if itemsize >= 4 else 512) if on_cpu else 4096


def fastest(launch: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    """Return the seconds that the best of a few runs took."""

    def several() -> Any:
        for _ in range(queued):
            result = launch()
        return result

    timer = Timer(launch, wait)
    timer.warm_up()
    # A fast GPU's run is little longer than a wait for it, so several share one wait.
    queued = min(math.ceil(0.005 / timer.once().total), 10)
    return min(each.total for each in Timer(several, wait).repeat(0.1, fewest=3)) / queued


@contextlib.contextmanager
def _repeating() -> Iterator[None]:
    """Silence the cell, which printed in its first run, and explain an error in a later one."""
    try:
        with Path(os.devnull).open("w", encoding="utf-8") as sink, contextlib.redirect_stdout(sink):
            yield
    except Exception as error:
        error.add_note(
            "The cell's first run worked, and a later one raised this. Timing runs a cell many "
            "times: move what can be done only once to an earlier cell."
        )
        raise
