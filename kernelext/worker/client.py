"""The notebook's side of the helper process: start it, ask it, and kill it on an interrupt."""

import atexit
import contextlib
import hashlib
import io
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from kernelext import progress
from kernelext.errors import Unavailable
from kernelext.worker.channel import Channel

_MOST_KEPT = 128


class Worker:
    """Calls `"module:function"` in another process. Every request carries all that it needs."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._results: dict[bytes, Any] = {}  # the least recently used first
        self._warmed: list[tuple[str, tuple[Any, ...]]] = []
        self._running: tuple[subprocess.Popen[bytes], Channel, IO[bytes]] | None = None

    @property
    def pid(self) -> int | None:
        return self._running[0].pid if self._running else None

    def warm(self, function: str, *args: Any) -> None:
        """Have it run some preparation while the notebook does something else."""
        if self._lock.acquire(blocking=False):
            try:
                connection = self._start()[1]
                if (function, args) not in self._warmed:
                    self._warmed.append((function, args))
                    connection.send((function, args, False))
            finally:
                self._lock.release()

    def call(self, function: str, *args: Any) -> Any:
        while not self._lock.acquire(timeout=0.05):
            progress.stop_if_cancelled()
        try:
            process, connection, log = self._start()
            try:
                connection.send((function, args, True))
                kind, result = _reply(connection)
            except (EOFError, ConnectionError):
                message = _obituary(process, log)
                self.stop()
                raise Unavailable(message) from None
            except BaseException:
                self.stop()
                raise
        finally:
            self._lock.release()
        if kind == "error":
            raise result
        return result

    def cached(self, function: str, *args: Any) -> Any:
        """`call`, for a function whose result depends on its arguments alone."""
        request = io.BytesIO()
        pickler = pickle.Pickler(request)
        pickler.fast = True  # no memo, so equal requests give equal bytes
        pickler.dump((function, args))
        key = hashlib.sha256(request.getvalue()).digest()
        self._results[key] = (
            self._results.pop(key) if key in self._results else self.call(function, *args)
        )
        if len(self._results) > _MOST_KEPT:
            del self._results[next(iter(self._results))]
        return self._results[key]

    def stop(self) -> None:
        running, self._running, self._warmed = self._running, None, []
        if running is not None:
            process, connection, log = running
            if process.poll() is None:
                # Its group, for a compiler that it may have started.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            connection.close()
            log.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Channel, IO[bytes]]:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        if self._running is None:
            ours, theirs = socket.socketpair()
            log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
            path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kernelext.worker.server", str(theirs.fileno())],
                    stdin=subprocess.PIPE,  # its end tells the helper that we're gone
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **path, **self._environment},
                    start_new_session=True,  # a terminal's Ctrl-C is for the notebook to handle
                )
            self._running = process, Channel(ours), log
        return self._running


def _reply(connection: Channel) -> tuple[str, Any]:
    while True:
        while not connection.poll(0.05):
            progress.stop_if_cancelled()
        kind, content = connection.receive()
        if kind == "step":
            progress.step(content)
        elif kind == "call":
            connection.send(pkgutil.resolve_name(content[0])(*content[1]))
        else:
            return kind, content


def _obituary(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    code = process.wait()
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    last = log.read().decode(errors="replace").strip().splitlines()[-1:]
    said = f" Its last words: {last[0][:200]}" if last and code != -signal.SIGKILL else ""
    return f"The helper process {how}. Your notebook is unharmed: try again.{said}"


# It sees no GPU, so it can hold none of the user's device memory.
helper = Worker({"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"})
atexit.register(helper.stop)
