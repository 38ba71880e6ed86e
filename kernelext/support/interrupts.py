"""This module chooses when an interrupt takes effect, so that nothing is left half done."""

import contextlib
import functools
import linecache
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from kernelext.support.users_code import is_users

P = ParamSpec("P")
R = TypeVar("R")
Handler = Callable[[int, FrameType | None], object]

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_RETRY_SECONDS = 0.005
# An interrupt waits at most this long for one call. A framework whose import is cut short
# can't be imported again, and a patch or a mode that is half undone stays for good.
_IMPORTING, _CLEANING_UP = 60.0, 1.0
_CLEANUP_METHODS = {"__enter__", "enter_context", "__exit__", "_unraisable"}
# Even to read a Ref, a call here gives its buffer away. Cut short, it never puts another back.
_RUNS_JAX_PROGRAMS = str(Path("jax", "_src", "interpreters", "pxla.py"))


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Hold interrupts until the block ends, so that one can't leave the notebook half restored."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(signal.SIGINT)


def interrupted_safely(function: Callable[P, R]) -> Callable[P, R]:
    """Make an interrupt wait while kernelext, or a library that it calls, imports or cleans up.

    In the user's own code, and what that calls, it acts at once as it does in a plain cell.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        usual = signal.getsignal(signal.SIGINT)
        if not (callable(usual) and _is_main_thread()) or isinstance(usual, _Deferring):
            return function(*args, **kwargs)
        handler = _Deferring(usual)
        try:
            with _handled_by(handler), handler:
                result = function(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            _shorten(interrupt)
            raise
        except Exception:
            if not handler.is_pending:
                raise
        if handler.is_pending:  # it was still deferred, or a library turned it into another error
            raise KeyboardInterrupt
        return result

    return guarded


def _shorten(interrupt: KeyboardInterrupt) -> None:
    """End the traceback where kernelext begins, as a compiler's frames take seconds to show."""
    entry, last = interrupt.__traceback__, None
    while entry and (following := entry.tb_next):
        file = following.tb_frame.f_code.co_filename
        if is_users(file):
            last = None
        elif file.startswith(_PACKAGE):
            last = last or entry
        entry = following
    if last:
        last.tb_next, interrupt.__suppress_context__ = None, True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _handled_by(handler: Handler) -> Iterator[None]:
    if not _is_main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:  # else the cell has set its own
            signal.signal(signal.SIGINT, before)


class _Deferring:
    """This SIGINT handler has the signal sent again a little later if it comes at a bad moment."""

    def __init__(self, usual: Handler) -> None:
        self.is_pending = False  # whether kernelext's own work has been asked to stop
        self._usual, self._is_open = usual, False
        self._first_seen: dict[FrameType, float] = {}
        self._retry: threading.Timer | None = None

    def __enter__(self) -> None:
        self._is_open = True
        self._report, sys.unraisablehook = sys.unraisablehook, self._unraisable

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        sys.unraisablehook = self._report
        self._cancel()
        self._first_seen.clear()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._cancel()
        ours = _our_frames(frame)
        if not self._is_open or any(map(self._needs_time, ours)):
            self._again()
        else:
            # The user's code may catch the interrupt, and their own handler may not raise one.
            self.is_pending = frame in ours and self._usual is signal.default_int_handler
            self._usual(number, frame)

    def _unraisable(self, event: Any) -> None:
        """Resend an interrupt that landed in a finalizer or weakref callback, which drops it."""
        if event.exc_type is KeyboardInterrupt:
            self._again()
        else:
            self._report(event)

    def _again(self) -> None:
        self.is_pending = True
        if self._is_open:
            main = threading.get_ident()
            retry = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (main, signal.SIGINT))
            retry.daemon = True
            retry.start()
            self._retry = retry

    def _cancel(self) -> None:
        if retry := self._retry:
            retry.cancel()
            retry.join()

    def _needs_time(self, frame: FrameType) -> bool:
        now, seconds = time.monotonic(), _longest_wait(frame)
        return bool(seconds) and now < self._first_seen.setdefault(frame, now) + seconds


def _our_frames(innermost: FrameType | None) -> list[FrameType]:
    """Return the frames on the stack that belong to kernelext or to a library that it calls."""
    found, ours = [], False
    for frame, _ in reversed(list(traceback.walk_stack(innermost))) if innermost else ():
        file = frame.f_code.co_filename
        ours = file.startswith(_PACKAGE) or (ours and not is_users(file))
        found += [frame] * ours
    return found


def _longest_wait(frame: FrameType) -> float:
    name, file = frame.f_code.co_name, frame.f_code.co_filename
    if name == "_find_and_load":
        return _IMPORTING
    if name == "__call__" and file.endswith(_RUNS_JAX_PROGRAMS):
        return _CLEANING_UP
    return _CLEANING_UP * (name in _CLEANUP_METHODS or _is_in_finally(frame))


def _is_in_finally(frame: FrameType) -> bool:
    """Judge by indentation, as bytecode doesn't say and parsing a large file takes seconds."""
    code, depth = frame.f_code, sys.maxsize
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno : frame.f_lineno]
    for line in reversed(lines):
        text = line.lstrip()
        if text and len(line) - len(text) < depth:
            depth = len(line) - len(text)
            if text.startswith("finally:"):
                return True
    return False
