"""This module shows one transient line that says what a slow magic is doing, and for how long."""

import contextlib
import contextvars
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from IPython.display import publish_display_data

from kernelext.support import progress
from kernelext.views.live import jupyter_kernel

QUIET_SECONDS = 0.5
_NOTHING = {"text/html": ""}  # nbconvert warns about an output with no data at all


@contextlib.contextmanager
def progress_line() -> Iterator[None]:
    """Show the steps of the work in this block once it proves slow; leave nothing visible."""
    if jupyter_kernel() is not None:
        draw = _notebook_line()
    elif sys.stderr.isatty():
        draw = _draw_in_terminal
    else:
        yield
        return

    steps = ["Working"]
    started = time.monotonic()
    done = threading.Event()

    def tick() -> None:
        if done.wait(QUIET_SECONDS):
            return
        shown = ""
        while not done.is_set():
            # Whole seconds keep updates few, since JupyterLab lays the cell out again for each.
            if (line := f"{steps[-1]} … {time.monotonic() - started:.0f} s") != shown:
                draw(shown := line)
            done.wait(0.2)
        draw("")

    # ipykernel finds the cell that an output belongs to in a context variable.
    ticker = threading.Thread(target=contextvars.copy_context().run, args=[tick], daemon=True)
    ticker.start()
    try:
        with progress.watching(steps.append):
            yield
    finally:
        done.set()
        ticker.join()


def _notebook_line() -> Callable[[str], None]:
    """Make an output that starts and ends empty, so a saved notebook never depends on timing."""
    transient = {"display_id": uuid.uuid4().hex}
    publish_display_data(_NOTHING, transient=transient)
    return lambda text: publish_display_data(
        {"text/plain": text} if text else _NOTHING, transient=transient, update=True
    )


def _draw_in_terminal(text: str) -> None:
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
