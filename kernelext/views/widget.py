"""This module has the classes that kernelext's widgets are built from."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import msgspec
import traitlets

from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.views.messages import Reply, pack

STATIC = Path(__file__).parent / "static"
# Views share a row's width equally. In a column, each is as tall as its content.
_SHARE = {"flex": "1 1 0%", "min_width": "0"}
_SHARE |= {"min_height": "max-content", "max_height": "max-content"}


class View(anywidget.AnyWidget):
    """A View is a widget with a `selection`, which both the browser and Python can set.

    `static` returns HTML for when the widget can't show. The widget hides HTML with its `mark`.
    """

    bundle: str  # the name of its JavaScript and CSS files, which widgets/build.js writes
    mark = traitlets.Unicode().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    static: Callable[[], str] = staticmethod(lambda: "Run the cell to see this view.")

    def __init__(self, **traits: Any) -> None:
        # Given a path, anywidget has each instance watch the file, and then never frees it.
        self._esm, self._css = _built(f"{self.bundle}.js"), _built(f"{self.bundle}.css")
        super().__init__(layout={**_SHARE, "margin": "0 2px"}, **traits)

    def check(self, selection: dict[str, Any]) -> None:
        """Raise a TraitError if this view has no such thing to select."""

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()  # a widget of its own, which ipywidgets would keep for ever
        super().close()

    @traitlets.validate("selection")
    def _checked(self, proposal: Any) -> Any:
        if proposal.value:
            self.check(proposal.value)
        return proposal.value


class Card(View):
    """A Card shows `html`. A click on an element selects the JSON in its `data-select`."""

    bundle = "card"

    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, html: str, rows: int = 0, mark: str = "") -> None:
        self._rows = rows
        self.static = lambda: self.html
        super().__init__(html=html, mark=mark)

    def check(self, selection: dict[str, Any]) -> None:
        check_index(selection, "row", self._rows)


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


class Group(ipywidgets.Box):
    """A Group is a row or a column of views that close together. It has the first's selection."""

    selection = traitlets.Dict()

    def __init__(self, *views: Any, flow: str = "column") -> None:
        # A box that scrolls, as it would by default, may shrink to no height inside another.
        layout = {**_SHARE, "flex_flow": flow, "grid_gap": "2px", "overflow": "visible"}
        super().__init__(views, layout=layout)
        traitlets.link((views[0], "selection"), (self, "selection"))

    def close(self) -> None:
        if self.comm is not None:
            for part in (*self.children, self.layout):
                part.close()
        super().close()

    @traitlets.validate("selection")
    def _checked(self, proposal: Any) -> Any:
        self.children[0].selection = proposal.value  # which may refuse it
        return proposal.value


def note(text: str) -> Card:
    return Card(f"<div>{escape(text)}</div>")


def check_index(selection: dict[str, Any], key: str, length: int) -> None:
    at = selection.get(key)
    if type(at) is not int or not 0 <= at < length:
        expected = f"{{{key!r}: n}} with n from 0 to {length - 1}, or {{}}" if length else "{}"
        raise traitlets.TraitError(f"The selection is {expected}, not {selection!r}.")


@cache
def _built(name: str) -> str:
    return (STATIC / name).read_text("utf-8")
