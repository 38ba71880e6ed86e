"""This module highlights and colours the user's code, for a widget and as static HTML."""

from collections.abc import Callable, Iterable, Iterator
from html import escape

from kernelext.model import Place, Source
from kernelext.model.source import CELL
from kernelext.views import messages
from kernelext.views.code import code_row
from kernelext.views.colours import Colours
from kernelext.views.highlight import source_spans


def sources_payload(sources: Iterable[Source], colours: Colours) -> list[messages.Source]:
    return [
        messages.Source(
            source.label,
            source.lines,
            source_spans(text for _, text in source.lines),
            [colours.get(Place(index, number)) for number, _ in source.lines],
        )
        for index, source in enumerate(sources)
    ]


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
