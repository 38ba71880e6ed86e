"""This module lets slow work say what it is doing, and be stopped from another thread."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_listener: contextvars.ContextVar[tuple[Callable[[str], None], threading.Event] | None]
_listener = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def watching(
    on_step: Callable[[str], None], cancelled: threading.Event | None = None
) -> Iterator[None]:
    """Call `on_step` at each step of the work in this block. Setting `cancelled` interrupts it."""
    token = _listener.set((on_step, cancelled or threading.Event()))
    try:
        yield
    finally:
        _listener.reset(token)


def step(what: str) -> None:
    if listener := _listener.get():
        listener[0](what)


class Preview(Protocol):
    """A Preview shows a result that is still being worked on."""

    def changed(self, result: Any, pending: Sequence[Any]) -> None:
        """Take the result as far as it has come, and the parts of it that are still to come."""

    def waiting(self) -> None:
        """Use a moment in which this thread is only waiting for a compiler."""


_preview: contextvars.ContextVar[Preview | None] = contextvars.ContextVar("preview", default=None)


@contextlib.contextmanager
def previewing(preview: Preview) -> Iterator[None]:
    token = _preview.set(preview)
    try:
        yield
    finally:
        _preview.reset(token)


def so_far(result: Any, pending: Sequence[Any]) -> None:
    if preview := _preview.get():
        preview.changed(result, pending)


def stop_if_cancelled() -> None:
    """Raise if this work has been cancelled. Whatever waits for long calls this often."""
    if (listener := _listener.get()) and listener[1].is_set():
        raise KeyboardInterrupt
    if preview := _preview.get():
        preview.waiting()


def interruptibly(work: Callable[[], T]) -> T:
    """Run native code that ignores signals on another thread, which an interrupt abandons.

    That thread is cancelled then, so it ends any process that it is waiting for.
    """
    future: Future[T] = Future()
    cancelled = threading.Event()

    def run() -> None:
        try:
            with watching(lambda step: None, cancelled):
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        while not wait([future], timeout=0.05).done:
            stop_if_cancelled()
    finally:
        cancelled.set()
    return future.result()
