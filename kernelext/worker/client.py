"""The notebook uses this module to start the helper process, call it and kill it on interrupt."""

import atexit
import functools
import hashlib
import io
import os
import pickle
import pkgutil
import threading
import time
from collections.abc import Callable
from typing import Any

from kernelext.support import lowered, progress
from kernelext.support.caches import Recent
from kernelext.support.errors import Unavailable
from kernelext.support.interrupts import deferred_interrupts
from kernelext.worker.channel import Channel
from kernelext.worker.process import Process

REVIEW_SECONDS = 60.0  # between checks of the process's size, so a large job seldom restarts it


class Worker:
    """A Worker calls `"module:function"` in another process. Each request is self-contained."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._results: Recent[Any] = Recent(128)
        self._warmed: list[tuple[str, tuple[Any, ...]]] = []
        self._process: Process | None = None
        self._reviewed = 0.0
        self._caller: int | None = None  # the thread whose request is being answered
        self._spare: Worker | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def environment(self) -> dict[str, str]:
        """Return the environment of the process that would answer a request now."""
        process = self._process
        return process.environment if process else {**os.environ, **self._environment}

    def warm(self, function: str, *args: Any) -> None:
        """Have the process prepare for a request, without waiting for it to finish."""
        with deferred_interrupts():  # half a message would garble the next
            if not self._lock.acquire(blocking=False):
                return
            try:
                channel = self._start().channel
                if (function, args) not in self._warmed:
                    self._warmed.append((function, args))
                    channel.send((function, args, False))
            except (ConnectionError, Unavailable):  # the request itself tries again, and says why
                self.stop()
            finally:
                self._lock.release()

    def call(self, function: str, *args: Any) -> Any:
        if self._caller == threading.get_ident():  # the process has called back, and is waiting
            self._spare = self._spare or Worker(self._environment)
            return self._spare.call(function, *args)
        while not self._lock.acquire(timeout=0.05):
            progress.stop_if_cancelled()
        try:
            self._caller, process = threading.get_ident(), self._start()
            try:
                process.channel.send((function, args, True))
                kind, result = _reply(process.channel)
            except (EOFError, ConnectionError):
                message = process.describe_exit()
                self.stop()
                raise Unavailable(message) from None
            except BaseException:
                self.stop()
                raise
            self._review(process)
        finally:
            self._caller = None
            self._lock.release()
        if kind == "error":
            raise result
        return result

    def cached(self, function: str, *args: Any) -> Any:
        """Like `call`, but reuse the result. The function must depend on its arguments alone."""
        return self._results.get(digest(function, args), lambda: self.call(function, *args))

    def kept(
        self,
        is_lasting: Callable[[Any], bool],
        function: str,
        *args: Any,
        by: "Worker | None" = None,
    ) -> Any:
        """Like `cached`, but also keep a result on disk if `is_lasting` says that it may be.

        `by` is another worker that does the work, if there is any to do.
        """
        worker = by or self
        key, call = digest(function, args), functools.partial(worker.call, function, *args)
        return self._results.get(
            key, lambda: lowered.get(key, worker.environment, call, is_lasting)
        )

    def stop(self) -> None:
        with deferred_interrupts():
            process, self._process, self._warmed = self._process, None, []
            if process:
                process.end()
            if self._spare:
                self._spare.stop()

    def _start(self) -> Process:
        if self._process and not self._process.is_usable():
            self.stop()
        if self._process is None:
            with deferred_interrupts():
                self._process, self._reviewed = Process(self._environment), time.monotonic()
        return self._process

    def _review(self, process: Process) -> None:
        if time.monotonic() >= self._reviewed + REVIEW_SECONDS:
            self._reviewed = time.monotonic()
            if process.has_outgrown():
                self.stop()


def digest(*request: Any) -> bytes:
    pickled = io.BytesIO()
    pickler = pickle.Pickler(pickled)
    pickler.fast = True  # no memo, so equal requests give equal bytes
    pickler.dump(request)
    return hashlib.sha256(pickled.getvalue()).digest()


def _reply(connection: Channel) -> tuple[str, Any]:
    while True:
        while not connection.poll(0.01):
            progress.stop_if_cancelled()
        kind, content = connection.receive()
        if kind == "step":
            progress.step(content)
        elif kind == "call":
            connection.send(pkgutil.resolve_name(content[0])(*content[1]))
        else:
            return kind, content


# The helper process sees no GPU, so it can hold none of the user's device memory.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
helper = Worker(ENVIRONMENT)
atexit.register(helper.stop)
