"""Sends a result to the front end in the richest form that it can show."""

import uuid
import zlib
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import publish_display_data

from kernelext.model import Check, Devices, Run, Trace
from kernelext.support.interrupts import interrupted_safely
from kernelext.views import live, receipts
from kernelext.views.trace.text import trace_text

if TYPE_CHECKING:
    from kernelext.model.sparse.layout import Layout

BUNDLE = Path(__file__).parent / "static" / "explorer.js"
_WIDGET = "application/vnd.jupyter.widget-view+json"
NOT_BUILT = "The explorer isn't built. In kernelext's widgets/ folder, run: npm ci && npm run build"


def show_trace(trace: Trace) -> None:
    """Display the static twin and then the explorer, or plain text. Computes no stage."""
    from kernelext.views.trace.static import static_html

    show_twice(trace, "trace", trace_text, static_html, lambda mark: trace_widget(trace, mark))


def trace_widget(trace: Trace, mark: str = "") -> Any:
    """A new explorer, which is the caller's to show and to close."""
    from kernelext.views.trace.explorer import Explorer
    from kernelext.views.trace.static import static_html

    explorer = Explorer(trace, mark=mark)
    explorer.static = lambda: static_html(trace)
    return explorer


def card_widget(html: str, rows: int = 0) -> Any:
    from kernelext.views.card import Card

    return Card(html, rows)


@interrupted_safely
def show_twice(
    result: Any,
    noun: str,
    text: Callable[[Any], str],
    html: Callable[[Any], str],
    widget: Callable[[str], Any],
) -> None:
    """As static HTML and then a widget, which is given the mark that it finds that twin by."""
    if result.as_text or live.jupyter_kernel() is None:
        show(text(result))
        return
    twin = html(result)
    mark = mark_of(twin)
    show(repr(result), marked(twin, mark))
    if is_built():
        show_widget(widget(mark), noun)


@interrupted_safely
def show_layout(layout: "Layout") -> None:
    """The picture goes first. Validation and the static twin follow while it is looked at."""
    from kernelext.views.markup import style
    from kernelext.views.sparse.static import layout_html, layout_text

    if layout.as_text or live.jupyter_kernel() is None:
        show(layout_text(layout))
        return
    mark, output = mark_of(repr((layout, layout.label, layout._as_read))), uuid.uuid4().hex

    def twin(html: str, update: bool = False) -> None:
        show(repr(layout), marked(html, mark), output, update)

    twin(f'{style("static.css")}<div class="kx-static">{escape(repr(layout))}</div>')
    if is_built():
        from kernelext.views.sparse.widget import LayoutView

        show_widget(widget := LayoutView(layout, mark=mark), "layout")
        widget.validate()
    twin(layout_html(layout), update=True)


def show_devices(devices: Devices) -> None:
    html = None if devices.as_text else receipts.devices_html(devices)
    show(receipts.devices_text(devices), html)


def show_check(check: Check) -> None:
    from kernelext.views.check import check_html, check_text

    plain = check.as_text or live.jupyter_kernel() is None
    show(check_text(check), None if plain else check_html(check))


def show_run(run: Run, as_text: bool = False) -> None:
    show(receipts.run_text(run), None if as_text else receipts.run_html(run))


def is_built() -> bool:
    if not BUNDLE.exists():
        show(NOT_BUILT)
    return BUNDLE.exists()


def mark_of(text: str) -> str:
    """What a widget finds its twin by. It is a checksum so that outputs are reproducible."""
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def marked(html: str, mark: str) -> str:
    return f'<div data-kx-static="{mark}">{html}</div>'


def show_widget(widget: Any, what: str, lasting: bool = False) -> None:
    """For a widget that is ours to close."""
    live.keep(widget, lasting)
    publish_widget(widget, what)


def publish_widget(widget: Any, what: str) -> None:
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    publish_display_data({"text/plain": f"Run the cell to explore this {what}.", _WIDGET: view})


def show(text: str, html: str | None = None, output: str = "", update: bool = False) -> None:
    """An output that is given an id can be updated later."""
    if live.jupyter_kernel() is None:
        print(text)
        return
    named: dict[str, Any] = {"transient": {"display_id": output}, "update": update}
    data = {"text/plain": text, **({"text/html": html} if html else {})}
    publish_display_data(data, **(named if output else {}))
