"""Sends a result to the front end in the richest form that it can show."""

import uuid
import zlib
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import publish_display_data

from kernelext.model import Check, Devices, Run, Trace
from kernelext.views import live, receipts
from kernelext.views.text import trace_text

if TYPE_CHECKING:
    from kernelext.layouts.layout import Layout

BUNDLE = Path(__file__).parent / "static" / "explorer.js"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOT_BUILT = (
    "The explorer isn't built. In kernelext's widgets/ folder, run: npm ci && npm run build"
)


def show_trace(trace: Trace) -> None:
    """Display the static twin and then the explorer, or plain text. Computes no stage."""
    from kernelext.views.twin import twin_html

    show_twice(trace, "trace", trace_text, twin_html, lambda mark: trace_widget(trace, mark))


def trace_widget(trace: Trace, twin: str = "") -> Any:
    """A new explorer, which is the caller's to show and to close."""
    from kernelext.views.explorer import Explorer

    return Explorer(trace, twin=twin)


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
    mark = f"{zlib.crc32(twin.encode(errors='replace')):08x}"  # so that outputs are reproducible
    show(repr(result), f'<div data-kx-twin="{mark}">{twin}</div>')
    if _is_built():
        _show_widget(widget(mark), noun)


def show_layout(layout: "Layout") -> None:
    """The picture goes first. Validation and the static twin follow while it is looked at."""
    from kernelext.views.code import style
    from kernelext.views.layout.static import layout_html, layout_text

    if layout.as_text or live.jupyter_kernel() is None:
        show(layout_text(layout))
        return
    # The mark is a checksum so that outputs are reproducible.
    mark = f"{zlib.crc32(repr((layout, layout.label, layout._as_read)).encode()):08x}"
    output = {"display_id": uuid.uuid4().hex}

    def twin(html: str, **update: bool) -> None:
        data = {"text/plain": repr(layout), "text/html": f'<div data-kx-twin="{mark}">{html}</div>'}
        publish_display_data(data, transient=output, **update)

    twin(f'{style("twin.css")}<div class="kx-twin">{escape(repr(layout))}</div>')
    if _is_built():
        from kernelext.views.layout.widget import LayoutView

        _show_widget(widget := LayoutView(layout, twin=mark), "layout")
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


def _is_built() -> bool:
    if not BUNDLE.exists():
        show(_NOT_BUILT)
    return BUNDLE.exists()


def _show_widget(widget: Any, what: str) -> None:
    live.keep(widget)
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    publish_display_data({"text/plain": f"Run the cell to explore this {what}.", _WIDGET: view})


def show(text: str, html: str | None = None) -> None:
    if live.jupyter_kernel() is None:
        print(text)
    else:
        publish_display_data({"text/plain": text, **({"text/html": html} if html else {})})
