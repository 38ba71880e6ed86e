"""The helper process's main loop."""

import os
import pkgutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from kernelext.errors import Unavailable, first_line


def serve(connection: Connection) -> None:
    reply: tuple[object, tuple[str, str] | None]
    while True:
        function, args, wants_reply = connection.recv()
        try:
            reply = pkgutil.resolve_name(function)(*args), None
        except Exception as error:
            # A failed warm-up fails again, and is reported, in the request that it prepared for.
            message = str(error) if isinstance(error, Unavailable) else first_line(error)
            reply = None, (message, traceback.format_exc())
        if wants_reply:
            connection.send(reply)


def _die_with_the_notebook() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with_the_notebook, daemon=True).start()
    serve(Connection(int(sys.argv[1])))
