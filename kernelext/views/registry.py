"""This module maps each type of result to its views, and displays any result.

A view is named as "module:function" under `kernelext.views`, and imported when it is first used,
so that a terminal or a script never loads ipywidgets.
"""

import os
import pkgutil
from typing import Any, NamedTuple

from kernelext.features.dashboard.board import Dashboard
from kernelext.model import Check, Devices, Mismatch, Run, Trace
from kernelext.model.bench import Bench, Profile
from kernelext.model.costs import Memory
from kernelext.model.diff import Diff
from kernelext.model.op import Index, Op
from kernelext.model.recompiles import Recompiles
from kernelext.model.refs import Refs
from kernelext.model.shader import Shader
from kernelext.model.sparse.layout import Layout
from kernelext.support.interrupts import interrupted_safely
from kernelext.views import live, outputs


class Static(NamedTuple):
    """A Static view is one output, of text and HTML. Its widget is a Card that holds the HTML."""

    text: str
    html: str | None
    rows: str | None = None  # the result's attribute that lists what a click can select
    below: str | None = None  # the attribute that lists further results, to show below it


class Interactive(NamedTuple):
    """An Interactive view is a widget, after static HTML that shows whenever the widget can't."""

    text: str
    html: str
    widget: str  # takes the result and the mark of the static output, which it hides
    noun: str  # ends "Run the cell to explore this ...", where widgets can't be shown
    show: str | None = None  # sends the outputs itself, for a view that later updates them


VIEWS: dict[type, Static | Interactive] = {
    Bench: Static("bench.words:bench_text", "bench.card:bench_html", "rows", below="traces"),
    Check: Static("check:check_text", "check:check_html", "rows"),
    Devices: Static("devices:devices_text", "devices:devices_html", "rows"),
    Recompiles: Static("recompiles:recompiles_text", "recompiles:recompiles_html", "compilations"),
    Run: Static("receipts:run_text", "receipts:run_html"),
    Shader: Static("shader:shader_text", "shader:shader_html", "definitions"),
    Dashboard: Interactive(
        "dashboard.static:dashboard_text",
        "dashboard.static:dashboard_html",
        "dashboard.widget:DashboardView",
        "dashboard",
        show="dashboard.widget:show",
    ),
    Diff: Interactive(
        "diff.static:diff_text", "diff.static:diff_html", "diff.widget:DiffView", "comparison"
    ),
    Index: Interactive("op.text:index_text", "op.static:index_html", "op.widget:OpView", "index"),
    Layout: Interactive(
        "sparse.static:layout_text",
        "sparse.static:layout_html",
        "sparse.widget:layout_widget",
        "layout",
        show="sparse.widget:show",
    ),
    Op: Interactive("op.text:op_text", "op.static:op_html", "op.widget:OpView", "operator"),
    Refs: Interactive(
        "refs.static:refs_text", "refs.static:refs_html", "refs.widget:TimelineView", "timeline"
    ),
    Trace: Interactive(
        "trace.text:trace_text", "trace.static:static_html", "trace.explorer:Explorer", "trace"
    ),
}
PLOTS = {
    Bench: "bench.plots:curves",
    Layout: "sparse.plot:plot",
    Memory: "memory:plot",
    Mismatch: "mismatches:plot",
    Profile: "bench.plots:roofline",
}


@interrupted_safely
def display(result: Any, as_text: bool = False) -> None:
    """Show a result in the richest form that this notebook or terminal can. Compute no stage."""
    if live.was_shown_already(result):
        return
    view = _view_of(result)
    as_text = as_text or getattr(result, "as_text", False)
    if as_text or view.html is None or live.jupyter_kernel() is None:
        outputs.show(load(view.text)(result))
    elif isinstance(view, Static):
        outputs.show(load(view.text)(result), load(view.html)(result))
        for each in _listed(result, view.below):
            display(each)
    elif view.show:
        load(view.show)(result, view.noun)
    else:
        html = load(view.html)(result)
        mark = outputs.mark_of(html)
        outputs.show(repr(result), outputs.marked(html, mark))
        if outputs.check_built():
            outputs.show_widget(widget(result, mark), view.noun)


def widget(result: Any, mark: str = "") -> Any:
    """Return a new ipywidget for a result. The caller shows it and closes it."""
    from kernelext.views.widget import Card, Group, note

    view = _view_of(result)
    if isinstance(view, Interactive):
        made = load(view.widget)(result, mark)
        made.static = lambda: load(view.html)(result)
        return made
    if view.html is None:
        return note(load(view.text)(result))
    card = Card(load(view.html)(result), len(_listed(result, view.rows)))
    return Group(card, *map(widget, _listed(result, view.below))) if view.below else card


def plot(result: Any, *arguments: Any) -> Any:
    """Draw a result with matplotlib."""
    return load(PLOTS[type(result)])(result, *arguments)


def save(trace: Trace, path: str | os.PathLike[str]) -> None:
    """Write a trace as JSON or as an HTML page, according to the path's suffix."""
    from kernelext import saving
    from kernelext.views.trace.export import trace_page

    saving.save(trace, path, trace_page)


def load(name: str) -> Any:
    """Import and return the function or class that an entry of the tables names."""
    return pkgutil.resolve_name(f"kernelext.views.{name}")


def _view_of(result: object) -> Static | Interactive:
    if isinstance(result, Refs) and not result.events:  # it has only a sentence to show
        return Static(VIEWS[Refs].text, None)
    return next(VIEWS[kind] for kind in type(result).__mro__ if kind in VIEWS)


def _listed(result: object, attribute: str | None) -> tuple[Any, ...]:
    return getattr(result, attribute) if attribute else ()
