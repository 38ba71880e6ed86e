"""This module reads each launch's time, and a run's peak memory, from `torch.profiler`."""

import collections
import contextlib
import itertools
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor.profiling import naming_kernels
from kernelext.features.bench.subject import NO_GPU_EVENTS, ProfiledRun, Subject
from kernelext.model import Trace
from kernelext.support.errors import Unavailable
from kernelext.support.interrupts import deferred_interrupts

_RUN, _GRAPH = "kernelext run", "## Call CompiledFxGraph"
_CALL = re.compile(r"\s+(?:\w+ = )?(\w+)(?:\.run)?\(")
# Kineto logs each start and stop. A CUDA build also looks for a GPU, even to profile the CPU.
_CHATTER = rb"^USDT:"
_NO_GPU = rb"^ERROR:.* gpuGetDeviceCount failed"


def profile(device: Any, subject: Subject, runs: int) -> list[ProfiledRun]:
    if hooks._profiler_enabled():
        raise Unavailable("Another torch.profiler is running. Stop it, and run the cell again.")
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with naming_kernels(), _recording(activities) as recorder:
        for _ in range(runs + 1):  # the first pays for the profiler's start
            subject.prepare()
            with torch.profiler.record_function(_RUN):
                subject.wait(subject.call())
    events = [e for e in recorder.events() if e.device_type == torch.autograd.DeviceType.CPU]
    if on_gpu and len(events) == len(recorder.events()):
        raise Unavailable(NO_GPU_EVENTS)
    events.sort(key=lambda event: event.time_range.start)
    launches = [e for e in events if e.cpu_parent and e.cpu_parent.name.startswith(_GRAPH)]
    return [
        ProfiledRun(
            window.elapsed_us() / 1e6,
            [
                (_key(e.name), (e.device_time_total if on_gpu else e.cpu_time_total) / 1e6)
                for e in launches
                if window.start <= e.time_range.start <= window.end
            ],
        )
        for window in [event.time_range for event in events if event.name == _RUN][1:]
    ]


def peak_bytes(device: Any, subject: Subject) -> int | None:
    """Measure a run's peak memory by profiling. CUDA's own counter is the user's to reset."""
    if hooks._profiler_enabled():
        return None
    subject.prepare()
    with _recording([ProfilerActivity.CPU], profile_memory=True) as recorder:
        subject.wait(subject.call())
    events = sorted(recorder.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    changes = (
        event.nbytes()
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    return int(max(itertools.accumulate(changes, initial=0)))


def launch_order(trace: Trace) -> dict[str, list[int]]:
    """Tell calls apart by their order in the wrapper, as every `mm` has one name in a profile."""
    wrapper = trace.stages["wrapper"]
    candidates = collections.defaultdict(list)
    for at, kernel in enumerate(trace.kernels):
        for text in kernel.text.split("\n") if kernel.language == "library" else [kernel.name]:
            candidates[text].append(at)
    order = collections.defaultdict(list)
    for number, line in enumerate(wrapper.text.split("\n"), 1):
        call = _CALL.match(line)
        found = candidates.get(line.strip()) or (candidates.get(call[1], []) if call else [])
        # Each graph numbers its kernels and buffers from 0.
        origins = set(wrapper.links.get(number, ()))
        for at in [at for at in found if origins <= set(trace.kernels[at].origins)][:1]:
            parts = trace.kernels[at].name.split(".")  # "mm", "aten.sort.stable"
            order[parts[len(parts) > 1]].append(at)
    return dict(order)


def _key(name: str) -> str:
    return re.sub(r"^\w+::", "", name)


@contextlib.contextmanager
def _recording(activities: list[Any], **options: Any) -> Iterator[Any]:
    recorder = torch.profiler.profile(activities=activities, **options)
    with contextlib.ExitStack() as stack:
        with _quietly(on_gpu := ProfilerActivity.CUDA in activities):
            recorder.start()
            stack.callback(_quietly(on_gpu)(recorder.stop))
        yield recorder


@contextlib.contextmanager
def _quietly(on_gpu: bool) -> Iterator[None]:
    """Drop the lines of Kineto's that say nothing about this run, and pass on the rest."""
    idle = re.compile(_CHATTER if on_gpu else _CHATTER + b"|" + _NO_GPU)
    with deferred_interrupts(), warnings.catch_warnings(), tempfile.TemporaryFile() as log:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            os.write(2, b"".join(line for line in log if not idle.match(line)))
