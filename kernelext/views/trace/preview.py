"""This module shows a trace's graph while its targets are being lowered, and each as it arrives."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kernelext.model import Trace
from kernelext.support import progress
from kernelext.support.interrupts import deferred_interrupts
from kernelext.views import live, outputs
from kernelext.views.trace.opening import first_graph
from kernelext.views.trace.static import static_html
from kernelext.worker.lanes import LARGE

if TYPE_CHECKING:
    from kernelext.views.trace.explorer import Explorer

PATIENCE = 0.15  # seconds. Kernels that arrive sooner are simply shown with their graph.


class _Preview:
    """This sends the very outputs that the trace would get at the end, and then updates them."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._trace: Trace | None = None
        self._pending: Sequence[Trace] = ()
        self._due = 0.0
        self._explorer: Explorer | None = None

    def changed(self, result: Any, pending: Sequence[Any]) -> None:
        if self._trace is None:
            is_large = len(first_graph(result).nodes) >= LARGE  # only a cache could be in time
            self._trace, self._due = result, time.monotonic() + PATIENCE * (not is_large)
        self._pending = pending
        if self._explorer:
            self._explorer.update(pending)

    def waiting(self) -> None:
        trace, is_due = self._trace, time.monotonic() > self._due
        if trace is None or self._explorer or not (self._pending and is_due):
            return
        from kernelext.views.trace.explorer import Explorer, holding_requests

        with deferred_interrupts():  # or the static view could stay unfinished
            mark = outputs.mark_of(html := static_html(trace))
            update = outputs.show_updatable(trace, html, mark)
            self._stack.callback(self._finish, trace, update)
            self._stack.enter_context(holding_requests())
            self._explorer = Explorer(trace, mark, self._pending)
            self._explorer.static = lambda: static_html(trace)
            outputs.show_widget(self._explorer, "trace")

    @deferred_interrupts()
    def _finish(self, trace: Trace, update: Callable[[str], None]) -> None:
        if self._pending:  # it was interrupted, and the rest can still be asked for
            self.changed(trace, ())
        update(static_html(trace))
        live.shown_already(trace)


@contextlib.contextmanager
def previewed() -> Iterator[None]:
    """Preview the trace that this block makes. Use it only if the cell is going to display that."""
    with contextlib.ExitStack() as stack:
        if live.jupyter_kernel() is not None and outputs.BUNDLE.exists():
            stack.enter_context(progress.previewing(_Preview(stack)))
        yield
