"""This module has further helper processes lower later targets while the first is lowered."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import psutil

from kernelext.support import progress
from kernelext.support.cores import usable_cores
from kernelext.support.errors import Unavailable
from kernelext.worker.client import ENVIRONMENT, Worker
from kernelext.worker.process import MOST_MEMORY

MOST = 3  # beside the usual helper process
LARGE = 200  # operations. Fewer are lowered in less time than a new process takes to start.
_lanes = [Worker(ENVIRONMENT) for _ in range(MOST)]


class Job(NamedTuple):
    title: str
    operations: int
    run: Callable[[Worker], object]  # it leaves its results in the usual helper's cache


@contextlib.contextmanager
def ahead(jobs: Sequence[Job | None]) -> Iterator[Callable[[int], None]]:
    """Start some of the later jobs, and yield a function that waits for one, given its place.

    The caller does every job itself afterwards, and finds those that were done here in the cache.
    """
    lanes, cancelled = _available(len(jobs) - 1), threading.Event()
    started: dict[int, tuple[str, Future[None]]] = {}

    def run(job: Job, lane: Worker) -> None:
        # The caller meets a failure again when it does the job, and reports it then.
        with progress.watching(lambda step: None, cancelled), contextlib.suppress(Unavailable):
            job.run(lane)

    def wait_for(at: int) -> None:
        if at in started:
            progress.step(started[at][0])
            while not wait([started[at][1]], timeout=0.05).done:
                progress.stop_if_cancelled()
            started[at][1].result()

    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in lanes]
        stack.callback(cancelled.set)
        for at, job in enumerate(jobs):
            turn = at % (len(lanes) + 1) - 1  # the caller takes a turn too
            if job and turn >= 0 and (job.operations >= LARGE or lanes[turn].pid):
                started[at] = job.title, threads[turn].submit(run, job, lanes[turn])
        yield wait_for


def _available(wanted: int) -> list[Worker]:
    """Return as many lanes as there are further cores, and memory for those not yet started."""
    cores = usable_cores()
    affordable = psutil.virtual_memory().available // MOST_MEMORY - 1
    return _lanes[: max(0, min(wanted, cores - 1, affordable + sum(bool(x.pid) for x in _lanes)))]


@atexit.register
def stop() -> None:
    for lane in _lanes:
        lane.stop()
