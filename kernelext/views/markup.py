"""This module makes the parts of static views: styles, prose, pictures and selectable rows."""

import base64
import functools
import io
import json
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

# This inline style sets no colour, so it suits any theme, and works in an untrusted notebook.
SMALL = "font-size:12px;opacity:0.75"
INK = "#7d8590"  # the colour of a picture's labels, which suits a light page and a dark one
_COMMENTS_AND_INDENTS = re.compile(r"/\*.*?\*/|\n\s*", re.DOTALL)


@functools.cache
def style(*sheets: str) -> str:
    """Return a <style> for an element of class `kx-card`, with a view's own style sheets added."""
    folder = Path(__file__).parent
    css = "".join((folder / name).read_text("utf-8") for name in ("code.css", *sheets))
    return f"<style>{_COMMENTS_AND_INDENTS.sub('', css)}</style>"


def card(classes: str, body: str, *sheets: str) -> str:
    """Return a static view: its style sheets, and then its body in a frame."""
    return f'{style(*sheets)}<div class="kx-card {classes}">{body}</div>'


def wrapped(tag: str, *parts: str) -> str:
    """Return each part of some HTML inside a `tag` of its own."""
    return "".join(f"<{tag}>{part}</{tag}>" for part in parts)


def prose(message: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(message))


def image(figure: Any, description: str, width: int = 400, dpi: int = 160) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, transparent=True, metadata={"Software": None})
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img width="{width}" alt="{description}" src="data:image/png;base64,{data}">'


def table(head: str, rows: Iterable[str], selects: bool = True) -> str:
    """Return a table from each row's cells. If it `selects`, a click on row n selects that."""
    body = "".join(f"<tr{selectable(row=at) * selects}>{row}</tr>" for at, row in enumerate(rows))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def selectable(**selection: object) -> str:
    """Return the HTML attribute that makes an element in a `Card` selectable by a click."""
    return f' data-select="{escape(json.dumps(selection))}"'
