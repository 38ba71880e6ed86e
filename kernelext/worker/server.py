"""This module is the main loop of the helper process."""

import contextlib
import gc
import os
import pkgutil
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.support.garbage import uncollected
from kernelext.worker import notebook
from kernelext.worker.channel import Channel

_NICENESS = 5


def serve(channel: Channel) -> None:
    notebook.channels.append(channel)
    is_warm = False
    while True:
        function, args, wants_reply = channel.receive()
        with contextlib.nullcontext() if wants_reply or is_warm else _kept_for_good():
            _answer(channel, function, args, wants_reply)
        is_warm |= not wants_reply
        del args  # they may hold large arrays


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """Keep the collector away from what the first warm-up makes, which is nearly all imports."""
    gc.collect()
    with uncollected():
        yield
        gc.freeze()


def _answer(channel: Channel, function: str, args: tuple[object, ...], wants_reply: bool) -> None:
    try:
        with progress.watching(lambda step: channel.send(("step", step)) if wants_reply else None):
            reply = "result", pkgutil.resolve_name(function)(*args)
    except UsageError as error:
        reply = "error", error
    except Exception as error:
        # A failed warm-up fails again, and is reported, in the request that it prepared for.
        reply = "error", Unavailable(first_line(error))
        reply[1].add_note(traceback.format_exc())
    if wants_reply:
        channel.send(reply)


def _give_way() -> None:
    """Where cores are short, let the browser go first, as it draws the graph meanwhile."""
    os.nice(_NICENESS)
    # Linux may share the cores between sessions first. Where it doesn't, the file is missing.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _die_with_the_notebook(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the notebook may have set it to be ignored
    _give_way()
    gc.set_threshold(100_000)  # by default, collecting takes a fifth of a compiler's time
    watcher = threading.Thread(target=_die_with_the_notebook, args=[sys.argv[2]], daemon=True)
    watcher.start()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
    watcher.join()
