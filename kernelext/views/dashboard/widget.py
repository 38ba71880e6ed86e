"""This module has the dashboard's widget: the history, above the chosen result or comparison."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import traitlets

from kernelext.analysis.diff import irdiff
from kernelext.features.dashboard import memory
from kernelext.features.dashboard.board import Dashboard
from kernelext.features.dashboard.history import MOST_BYTES, Entry, history
from kernelext.model import Trace
from kernelext.model.bench import Bench
from kernelext.model.recompiles import Recompiles
from kernelext.model.shader import Shader
from kernelext.support.errors import UsageError
from kernelext.views import outputs
from kernelext.views.dashboard import static, words
from kernelext.views.widget import Card, Group, note


class Overview(Card):
    """An Overview lists the history and the devices' memory."""

    def __init__(self, mark: str) -> None:
        super().__init__("", mark=mark)
        self.static = lambda: static.static_html(self._devices)
        self.refresh()

    def refresh(self) -> None:
        self._devices = memory.survey()
        self.draw()

    def check(self, selection: dict[str, Any]) -> None:
        numbers, known = selection.get("entries"), [entry.number for entry in history.entries]
        if not (isinstance(numbers, list | tuple) and len(numbers) in (1, 2)):
            expected = "{'entries': [n]}, {'entries': [a, b]} or {}"
            raise traitlets.TraitError(f"The selection is {expected}, not {selection!r}.")
        for number in numbers:
            if number not in known:
                latest = f"The latest is {known[-1]}." if known else "It is empty."
                raise traitlets.TraitError(f"The history has no entry {number!r}. {latest}")

    def draw(self, busy: bool = False) -> None:
        self.html = static.live_html(self._devices, self.selection.get("entries", ()), busy)


class DashboardView(Group):
    """A DashboardView shows the history and, below it, `view`: the chosen entries' widget."""

    def __init__(self, _board: Dashboard, mark: str = "") -> None:
        self._overview = Overview(mark)
        self.static = self._overview.static
        self.on_news: Callable[[], None] = lambda: None
        super().__init__(self._overview)
        self._overview.on_msg(lambda *_: self._update())
        history.watchers.append(self._update)

    @property
    def view(self) -> Any:
        return self.children[1] if len(self.children) > 1 else None

    def close(self) -> None:
        if self._update in history.watchers:
            history.watchers.remove(self._update)
        super().close()

    def _update(self) -> None:
        if len(_entries(self.selection)) < len(self.selection.get("entries", ())):
            self.selection = {}
        self._overview.refresh()
        self.on_news()

    @traitlets.observe("selection")
    def _open(self, _change: object) -> None:
        entries = _entries(self.selection)
        self._overview.draw(busy=True)
        try:
            self._put(_view(entries) if entries else None)
        except Exception as error:  # a click has no cell to raise in
            named = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            self._put(note(f"{named}{error}"))
        finally:
            self._overview.draw()

    def _put(self, view: Any) -> None:
        old, self.children = self.view, (self._overview, *filter(None, [view]))
        if old:
            old.close()


def show(board: Dashboard, noun: str) -> None:
    """Send the static view and the widget, and keep the static view current for saving."""
    mark = outputs.mark_of("dashboard")
    widget = DashboardView(board, mark) if outputs.check_built() else None
    html = widget.static() if widget else static.dashboard_html(board)
    update = outputs.show_updatable(board, html, mark)
    if widget:
        widget.on_news = lambda: update(widget.static())
        outputs.show_widget(widget, noun, lasting=True)


def _entries(selection: dict[str, Any]) -> list[Entry]:
    return [e for n in selection.get("entries", ()) for e in history.entries if e.number == n]


def _view(entries: Sequence[Entry]) -> Any:
    """Return the widget of one entry's result, or of the comparison of two."""
    if len(entries) == 1:
        return _alone(entries[0])
    results = [entry.result for entry in entries]
    if any(not isinstance(r, Trace | Bench) or isinstance(r, Recompiles | Shader) for r in results):
        return _side_by_side(entries)
    labels = [f"{side} · #{entry.number}" for side, entry in zip("AB", entries, strict=True)]
    try:
        diff = irdiff(*results, labels=labels).widget()
    except UsageError as reason:  # such as for traces of two frameworks
        return Group(note(str(reason)), _side_by_side(entries))
    is_timed = all(isinstance(result, Bench) for result in results)
    return Group(diff, _side_by_side(entries)) if is_timed else diff


def _side_by_side(entries: Sequence[Entry]) -> Group:
    sides = (
        Group(Card(f"<div><b>{side}</b>&ensp;{escape(words.title(entry))}</div>"), _alone(entry))
        for side, entry in zip("AB", entries, strict=True)
    )
    return Group(*sides, flow="row")


def _alone(entry: Entry) -> Any:
    if (result := entry.result) is not None:
        return result.widget()
    return note(
        f"{entry.summary} had over {MOST_BYTES // 2**20} MiB of arrays, which the history doesn't "
        "keep alive. Run its cell again with -o NAME."
    )
