"""This module has the base class of widgets that compute more when the browser asks for it."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import traitlets

from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.views.messages import Reply, pack
from kernelext.views.widget import View


class Answering(View):
    """An Answering widget comes with its first view in `payload`, and answers requests for more.

    The browser sends `{id, want}` to ask and `{id, stop}` to cancel. Each `Reply` has that `id`.
    """

    payload = traitlets.Bytes().tag(sync=True)

    def __init__(self, payload: object, mark: str) -> None:
        self._pending: dict[str, threading.Event] = {}
        super().__init__(payload=pack(payload), mark=mark)
        self.on_msg(self._receive)

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        """Return the answer to a request. What this sets on `reply` is sent even if it raises."""
        raise NotImplementedError

    def close(self) -> None:
        for cancelled in list(self._pending.values()):
            cancelled.set()
        super().close()

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        request = message["id"]
        if "want" in message:
            self._pending[request] = threading.Event()
            self._report(request, "Starting")
            # A thread does the work, so that Jupyter's kernel can still hear Stop and run cells.
            work = threading.Thread(target=self._answer, args=(request, message["want"]))
            work.daemon = True
            work.start()
        elif cancelled := self._pending.get(request):
            cancelled.set()

    def _report(self, request: str, step: str) -> None:
        self.send(msgspec.to_builtins(Reply(request, step)))

    def _answer(self, request: str, want: Sequence[Any]) -> None:
        reply, buffers = Reply(request), []
        try:
            with progress.watching(partial(self._report, request), self._pending[request]):
                buffers.append(pack(self.compute(want, reply)))
            reply.done = True
        except KeyboardInterrupt:
            reply.error = "Stopped."
        except Unavailable as error:
            reply.error = str(error)
        except Exception as error:
            reply.error = f"{type(error).__name__}: {error}"
        del self._pending[request]
        self.send(msgspec.to_builtins(reply), buffers)
