"""This module renders highlighted code as static HTML."""

from collections.abc import Iterable
from html import escape

from kernelext.support.wording import clip
from kernelext.views.highlight import pieces

MOST_COLUMNS = 200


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
