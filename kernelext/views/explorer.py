"""The explorer widget: sends a trace to the browser, and computes the stages that it asks for."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from kernelext import progress
from kernelext.errors import Unavailable
from kernelext.model import Trace
from kernelext.model.wire import Json
from kernelext.views import payload as payloads

_STATIC = Path(__file__).parent / "static"
_compiling = threading.Lock()  # one request at a time, across all explorers


class Explorer(anywidget.AnyWidget):
    """The browser sends `{id, want}` or `{id, stop}`; replies are `step`s, then `done` or `error`.

    `want` is a path: `[target]`, which lowers nothing, or that followed by `"stages", name`,
    by `"kernels"`, by `"kernels", index, name` or by `"kernel graph"`.
    """

    _esm = _STATIC / "explorer.js"
    _css = _STATIC / "explorer.css"

    payload = traitlets.Bytes().tag(sync=True)
    twin = traitlets.Unicode().tag(sync=True)

    def __init__(self, trace: Trace, twin: str = "") -> None:
        self._trace = trace
        self._pending: dict[str, threading.Event] = {}
        super().__init__(payload=payloads.pack(payloads.trace_payload(trace)), twin=twin)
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
        trace = None
        outcome: Json = {"done": True}
        try:
            with progress.watching(on_step, self._pending[request]):
                trace = self._trace.on(want[0])
                buffers.append(payloads.pack(_compute_in_turn(trace, want[1:])))
        except KeyboardInterrupt:
            outcome = {"error": "Stopped."}
        except Unavailable as error:
            outcome = {"error": str(error)}
        except Exception as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
        del self._pending[request]
        if trace is not None:
            outcome["findings"] = payloads.findings_payload(trace)
        self.send({"id": request, **outcome}, buffers)


def _compute_in_turn(trace: Trace, path: Sequence[Any]) -> Any:
    if not path:
        return payloads.target_payload(trace)
    if _compiling.locked():
        progress.step("Waiting for another stage to finish")
    while not _compiling.acquire(timeout=0.05):
        progress.stop_if_cancelled()
    try:
        progress.step(f"Computing {path[-1]} for {trace.target}")
        match path:
            case ["stages", name]:
                return payloads.stage_payload(trace.stages[name])
            case ["kernels", index, name]:
                return payloads.stage_payload(trace.kernels[index].stages[name])
            case ["kernels"]:
                return payloads.kernels_payload(trace.kernels)
            case ["kernel graph"]:
                return payloads.kernel_graph_payload(trace)
        raise ValueError(f"expected the path of a stage or the kernels, got {path!r}")
    finally:
        _compiling.release()
