"""This module shows code with its highlighting and colours, as static HTML or for a widget."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from kernelext.model import Origin, Place, Source
from kernelext.model.source import CELL
from kernelext.support.wording import clip
from kernelext.views import messages
from kernelext.views.highlight import pieces, source_spans

Colours = dict[Place, str]

MOST_COLUMNS = 200
# These are from Okabe and Ito's and Paul Tol's palettes for colour blindness, with unlike ones
# adjacent. They are only stripes and tints behind text, so one set serves light and dark themes.
PALETTE = ("#3d9be9", "#e69f00", "#12a884", "#d66fb0", "#8b7cf0", "#d5c520", "#e2622b", "#4cc9dc")


def line_colours(origins: Iterable[Origin]) -> Colours:
    """Give a colour to each origin's innermost line. A line that only calls another gets none."""
    places = {origin.places[-1] for origin in origins if origin.places}
    return dict(zip(sorted(places), cycle(PALETTE)))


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


def python_rows(lines: Sequence[tuple[Any, str]], tints: Mapping[Any, str | None]) -> Iterator[str]:
    """Yield numbered lines of the user's code as HTML. `tints` has colours by line number."""
    for (number, text), spans in zip(lines, source_spans(t for _, t in lines), strict=True):
        yield code_row(str(number), text, spans, tints.get(number))


def source_rows(
    index: int, source: Source, most: int, colours: Colours, below: Callable[[int], Iterable[str]]
) -> Iterator[str]:
    """Yield a source's first lines as HTML. `below` gives the rows to put under a cell's line."""
    shown = source.lines[:most]
    if source.label and shown:
        yield f"\n<b>{escape(source.label)}</b>"
    for (number, text), spans in zip(shown, source_spans(t for _, t in shown), strict=True):
        yield code_row(str(number), text, spans, colours.get(Place(index, number)))
        yield from below(number) if index == CELL else ()


def sources_payload(sources: Iterable[Source], colours: Colours) -> list[messages.Source]:
    payload = []
    for index, source in enumerate(sources):
        spans = source_spans(text for _, text in source.lines)
        tints = [colours.get(Place(index, number)) for number, _ in source.lines]
        payload.append(messages.Source(source.label, source.lines, spans, tints, source.package))
    return payload
