"""The dashboard: the devices' memory, and the notebook's results by cell."""

import uuid
from dataclasses import dataclass
from typing import Any

from kernelext.features.dashboard import memory
from kernelext.features.dashboard.history import Entry, history
from kernelext.model import Finding
from kernelext.model.run import Memory
from kernelext.views import display, live
from kernelext.views.dashboard import static, words


@dataclass(frozen=True, repr=False)
class Dashboard:
    """A window on the notebook: it always reads as things are now."""

    as_text: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The oldest first. Each has a `number`, a `magic`, its `cell` and its `result`."""
        return history.entries

    @property
    def devices(self) -> tuple[Memory, ...]:
        return memory.survey()

    def widget(self, mark: str = "") -> Any:
        """An ipywidget. Its `selection` is `{"entries": [n]}`, or two numbers to compare."""
        from kernelext.views.dashboard.widget import DashboardView

        return DashboardView(mark)

    def __repr__(self) -> str:
        return f"Dashboard({words.tally(self.entries)})"

    def _ipython_display_(self) -> None:
        if self.as_text or live.jupyter_kernel() is None:
            display.show(static.dashboard_text(self.devices))
            return
        mark, output = display.mark_of("dashboard"), uuid.uuid4().hex
        widget = self.widget(mark) if display.is_built() else None

        def twin(html: str, update: bool = True) -> None:
            display.show(repr(self), display.marked(html, mark), output, update)

        twin(widget.static() if widget else static.static_html(self.devices), update=False)
        if widget:
            widget.on_news = lambda: twin(widget.static())  # so that what is saved is current
            display.show_widget(widget, "dashboard", lasting=True)


def dashboard(*, text: bool = False) -> Dashboard:
    """`%dashboard`: this notebook's results, and its devices' memory."""
    return Dashboard(text)
