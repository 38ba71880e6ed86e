"""This module reads each HLO instruction's time from jax.profiler."""

import bisect
import collections
import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from kernelext.backends.jax.xla.dumps import symbol_of
from kernelext.features.bench.attribution import Span, shared
from kernelext.features.bench.subject import NO_GPU_EVENTS, ProfiledRun, Subject
from kernelext.support.errors import Unavailable, first_line
from kernelext.support.interrupts import deferred_interrupts

_RUN = "kernelext run"
_END, _TASK = "end: ", "ThreadpoolListener::StartRegion"
# The span of a loop, branch or call includes its body, which would then count twice.
_CONTROL_FLOW = re.compile(r"(while|conditional|cond|call|closed_call)(_\d+|_clone)*$")


def profile(on_gpu: bool, subject: Subject, runs: int) -> list[ProfiledRun]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
        with contextlib.ExitStack() as stack:
            with deferred_interrupts():
                try:
                    jax.profiler.start_trace(folder, profiler_options=options)
                except RuntimeError as error:  # the user's own profiler is running
                    raise Unavailable(first_line(error)) from error
                stack.callback(deferred_interrupts()(jax.profiler.stop_trace))
            for _ in range(runs):
                subject.prepare()
                with jax.profiler.TraceAnnotation(_RUN):
                    subject.wait(subject.call())
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    host = [list(line.events) for p in data.planes if "/host:" in p.name for line in p.lines]
    streams = [list(line.events) for p in data.planes if "/device:" in p.name for line in p.lines]
    spans = list(_on_gpu(streams) if on_gpu else _on_cpu(host))
    if on_gpu and not spans:
        raise Unavailable(NO_GPU_EVENTS)
    spans = sorted((s for s in spans if not _CONTROL_FLOW.match(s[0])), key=lambda s: s[1])
    windows = [(e.start_ns, e.end_ns) for thread in host for e in thread if e.name == _RUN]
    if not windows:
        raise Unavailable("The profiler's buffer overflowed. Try a cell with fewer launches.")
    profiled = []
    for start, end in windows:
        inside = [(name, a / 1e9, min(b, end) / 1e9) for name, a, b in spans if start <= a < end]
        profiled.append(ProfiledRun((end - start) / 1e9, shared(inside)))
    return profiled


def _on_gpu(streams: list[list[Any]]) -> Iterator[Span]:
    for event in (event for stream in streams for event in stream):
        if name := dict(event.stats).get("hlo_op"):
            # Inside a CUDA graph, only the GPU kernel's own name says which instruction it is.
            name = event.name if name.startswith("command_buffer") else name
            yield symbol_of(name), event.start_ns, event.end_ns


def _on_cpu(threads: list[list[Any]]) -> Iterator[Span]:
    """Yield each instruction's span, though its event ends once the thread pool has its work.

    The thread that finishes that work marks its end, but first runs what was waiting for it.
    """
    marks = collections.defaultdict(list)
    launched = []
    for thread in threads:
        events = [(event, dict(event.stats)) for event in thread]
        launched += [(event, stats) for event, stats in events if "hlo_op" in stats]
        starts = sorted(event.start_ns for event, stats in events if "hlo_op" in stats)
        tasks = [0.0, *sorted(event.start_ns for event in thread if event.name == _TASK)]
        for event, stats in events:
            if event.name.startswith(_END):
                task = tasks[bisect.bisect_right(tasks, event.start_ns) - 1]
                name = event.name.removeprefix(_END)
                marks[name, stats.get("_c")].append((event.start_ns, task, starts))
    for event, stats in launched:
        end = event.end_ns
        if len(found := marks[event.name, stats.get("_p")]) == 1:
            marked, task, starts = found[0]
            following = bisect.bisect_left(starts, max(end, task))
            end = max(end, min([marked, *starts[following : following + 1]]))
        yield symbol_of(stats["hlo_op"]), event.start_ns, end
