"""Highlighted code as static HTML."""

import functools
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path

from kernelext.views.highlight import pieces

MOST_COLUMNS = 200

_COMMENTS_AND_INDENTS = re.compile(r"/\*.*?\*/|\n\s*", re.DOTALL)


@functools.cache
def style(sheet: str) -> str:
    """For an element of class `kx-card`, with a view's own style sheet."""
    css = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in ("code.css", sheet))
    return f"<style>{_COMMENTS_AND_INDENTS.sub('', css)}</style>"


def code_row(gutter: str, text: str, spans: str, colour: str | None) -> str:
    code = "".join(
        escape(piece, quote=False)
        if kind == "_"
        else f'<span class="kx-{kind}">{escape(piece, quote=False)}</span>'
        for kind, piece in pieces(clip(text, MOST_COLUMNS), spans)
        if piece
    )
    row = f'<span class="kx-c">{gutter:>5}</span>  {code}'
    if colour is None:
        return row
    red, green, blue = bytes.fromhex(colour[1:])
    tint = f"background-color:rgba({red},{green},{blue},0.18)"
    return f'<span class="kx-linked" style="{tint}">{row}</span>'


def pre(rows: Iterable[str]) -> str:
    return "<pre>" + "\n".join(rows) + "</pre>"


def prose(message: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(message))


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
