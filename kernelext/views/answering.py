"""A widget that starts from one payload, and computes the rest when the browser asks for it."""

import threading
from collections.abc import Sequence
from typing import Any

import traitlets

from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.views.trace.messages import Json, pack
from kernelext.views.widget import STATIC, View

__all__ = ["STATIC", "Answering"]


class Answering(View):
    """The browser sends `{id, want}` or `{id, stop}`. It gets `step`s, then `done` or `error`."""

    payload = traitlets.Bytes().tag(sync=True)

    def __init__(self, payload: Json, mark: str) -> None:
        self._pending: dict[str, threading.Event] = {}
        super().__init__(payload=pack(payload), mark=mark)
        self.on_msg(self._receive)

    def compute(self, want: Sequence[Any], extras: Json) -> Any:
        """What it puts in `extras` goes with the reply, even with an error."""
        raise NotImplementedError

    def close(self) -> None:
        for cancelled in list(self._pending.values()):
            cancelled.set()
        super().close()

    def _receive(self, _widget: object, message: Json, _buffers: object) -> None:
        request = message["id"]
        if "want" in message:
            self._pending[request] = threading.Event()
            self.send({"id": request, "step": "Starting"})
            # On a thread, so that the kernel stays free to hear Stop and to run cells.
            work = threading.Thread(target=self._answer, args=(request, message["want"]))
            work.daemon = True
            work.start()
        elif cancelled := self._pending.get(request):
            cancelled.set()

    def _answer(self, request: str, want: Sequence[Any]) -> None:
        def on_step(step: str) -> None:
            self.send({"id": request, "step": step})

        buffers = []
        extras: Json = {}
        outcome: Json = {"done": True}
        try:
            with progress.watching(on_step, self._pending[request]):
                buffers.append(pack(self.compute(want, extras)))
        except KeyboardInterrupt:
            outcome = {"error": "Stopped."}
        except Unavailable as error:
            outcome = {"error": str(error)}
        except Exception as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
        del self._pending[request]
        self.send({"id": request, **outcome, **extras}, buffers)
