"""This module sends a cell's outputs to the notebook: text, HTML and widgets."""

import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.display import publish_display_data

from kernelext.views import live

BUNDLE = Path(__file__).parent / "static" / "explorer.js"
_WIDGET = "application/vnd.jupyter.widget-view+json"
NOT_BUILT = "The explorer isn't built. In kernelext's widgets/ folder, run: npm ci && npm run build"


def show(text: str, html: str | None = None, **options: Any) -> None:
    """Send one output to the notebook, or print its text where there is no notebook."""
    if live.jupyter_kernel() is None:
        print(text)
    else:
        forms = {"text/plain": text} | ({"text/html": html} if html else {})
        publish_display_data(forms, **options)


def show_updatable(result: object, html: str, mark: str) -> Callable[[str], None]:
    """Send a result's static HTML, and return a function that replaces it with other HTML."""
    named = {"display_id": uuid.uuid4().hex}

    def send(html: str, update: bool = True) -> None:
        show(repr(result), marked(html, mark), transient=named, update=update)

    send(html, update=False)
    return send


def check_built() -> bool:
    """Return whether the widgets' JavaScript is built. If it isn't, show how to build it."""
    if not BUNDLE.exists():
        show(NOT_BUILT)
    return BUNDLE.exists()


def mark_of(text: str) -> str:
    """Return the mark by which a widget finds its static view: a checksum, to be reproducible."""
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def marked(html: str, mark: str) -> str:
    return f'<div data-kx-static="{mark}">{html}</div>'


def show_widget(widget: Any, noun: str, lasting: bool = False) -> None:
    """Send a widget that kernelext owns, and will close when its cell is run again."""
    live.keep(widget, lasting)
    publish_widget(widget, noun)


def publish_widget(widget: Any, noun: str) -> None:
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    publish_display_data({"text/plain": f"Run the cell to explore this {noun}.", _WIDGET: view})
