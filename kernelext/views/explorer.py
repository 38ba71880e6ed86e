"""The explorer widget: sends a trace to the browser, and computes the stages that it asks for."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from kernelext import progress
from kernelext.errors import Unavailable
from kernelext.model import Trace
from kernelext.model.wire import Json
from kernelext.views.payload import kernels_payload, pack, stage_payload, trace_payload

_STATIC = Path(__file__).parent / "static"
_compiling = threading.Lock()  # one request at a time, across all explorers


class Explorer(anywidget.AnyWidget):
    """The browser sends `{id, want}` or `{id, stop}`; replies are `step`s, then `done` or `error`.

    `want` is a path: `["stages", name]`, `["kernels"]` or `["kernels", index, name]`.
    """

    _esm = _STATIC / "explorer.js"
    _css = _STATIC / "explorer.css"

    payload = traitlets.Bytes().tag(sync=True)
    twin = traitlets.Unicode().tag(sync=True)

    def __init__(self, trace: Trace, twin: str = "") -> None:
        self._trace = trace
        self._pending: dict[str, threading.Event] = {}
        super().__init__(payload=pack(trace_payload(trace)), twin=twin)
        self.on_msg(self._receive)

    def close(self) -> None:
        for cancelled in list(self._pending.values()):
            cancelled.set()
        if self.comm is not None:
            self.layout.close()  # a widget of its own, which ipywidgets would keep for ever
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
        outcome: Json = {"done": True}
        try:
            with progress.watching(on_step, self._pending[request]):
                buffers.append(pack(self._compute_in_turn(want)))
        except KeyboardInterrupt:
            outcome = {"error": "Stopped."}
        except Unavailable as error:
            outcome = {"error": str(error)}
        except Exception as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
        del self._pending[request]
        findings = [asdict(finding) for finding in self._trace.findings]
        self.send({"id": request, **outcome, "findings": findings}, buffers)

    def _compute_in_turn(self, want: Sequence[Any]) -> Any:
        if _compiling.locked():
            progress.step("Waiting for another stage to finish")
        while not _compiling.acquire(timeout=0.05):
            progress.stop_if_cancelled()
        try:
            progress.step(f"Computing {want[-1]}")
            match want:
                case ["stages", name]:
                    return stage_payload(self._trace.stages[name])
                case ["kernels", index, name]:
                    return stage_payload(self._trace.kernels[index].stages[name])
                case ["kernels"]:
                    return kernels_payload(self._trace.kernels)
            raise ValueError(f"expected the path of a stage or the kernels, got {want!r}")
        finally:
            _compiling.release()
