"""This module matches the launches that a profiler saw with a trace's kernels."""

import collections
import statistics
from collections.abc import Iterable, Iterator

from kernelext.features.bench.subject import ProfiledRun
from kernelext.model import Finding, Trace
from kernelext.model.bench import BenchRow, KernelTime, Profile
from kernelext.model.times import Times
from kernelext.support.wording import duration

Span = tuple[str, float, float]  # a name, its start and its end


def join(
    trace: Trace, order: dict[str, list[int]], runs: list[ProfiledRun], device: str
) -> Profile:
    """Return a Profile of each kernel's median time over the runs, and set `trace.times`."""
    assigned = [assign(run.launches, order) for run in runs]
    timed = [
        KernelTime(
            kernel,
            statistics.median(sum(each[at]) for each in assigned),
            statistics.median_low(len(each[at]) for each in assigned),
        )
        for at, kernel in enumerate(trace.kernels)
    ]
    unattributed = statistics.median(
        max(run.seconds - sum(map(sum, each.values())), 0.0)
        for run, each in zip(runs, assigned, strict=True)
    )
    trace.times = Times(tuple(float(each.seconds) for each in timed), unattributed)
    seen = sorted((each for each in timed if each.seconds), key=lambda each: -each.seconds)
    return Profile(device, trace, tuple(seen), unattributed, None)


def assign(
    launches: Iterable[tuple[str, float]], order: dict[str, list[int]]
) -> dict[int, list[float]]:
    """Return each kernel's launch times. Those of one name go by order, if the counts agree."""
    by_name = collections.defaultdict(list)
    for name, seconds in launches:
        by_name[name].append(seconds)
    assigned = collections.defaultdict(list)
    for name, times in by_name.items():
        turns = order.get(name, [])
        if len(set(turns)) == 1 or len(turns) == len(times):
            for at, seconds in enumerate(times):
                assigned[turns[at % len(turns)]].append(seconds)
    return assigned


def shared(spans: list[Span]) -> list[tuple[str, float]]:
    """Return each span's length, splitting time evenly among the spans that overlap in it."""
    edges = sorted((time, at) for at, span in enumerate(spans) for time in span[1:])
    lengths = [0.0] * len(spans)
    running: set[int] = set()
    last = 0.0
    for time, at in edges:
        for each in running:
            lengths[each] += (time - last) / len(running)
        running ^= {at}
        last = time
    return [(span[0], length) for span, length in zip(spans, lengths, strict=True)]


def gaps(profile: Profile, row: BenchRow) -> Iterator[Finding]:
    if profile.contradicts(row):
        message = (
            f"On {profile.device}, a compiled run took {duration(row.median)} when it was timed, "
            f"but {duration(profile.total)} under the profiler. Other work on the machine is the "
            "usual cause: stop it, and run the cell again."
        )
        yield Finding("noise", None, message)
    if profile.unattributed > profile.total / 2:
        message = (
            f"On {profile.device}, most of a compiled run is in none of the listed kernels. That "
            "is dispatch, allocation, Python between graphs, or a loop that was compiled whole. "
            "To compare the kernels themselves, try larger inputs."
        )
        yield Finding("overhead", None, message)
