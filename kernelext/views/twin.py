"""The explorer's static twin: what a saved notebook shows when no kernel is behind it.

An untrusted notebook and GitHub strip <style>, so structure comes from plain tags, and the colours
that link code to source are inline.
"""

import re
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from kernelext.model import Finding, Origin, Place, Trace
from kernelext.model.source import CELL, cell_lines
from kernelext.model.stage import Listing
from kernelext.views.colours import line_colours
from kernelext.views.highlight import Highlighter, pieces, source_spans
from kernelext.views.opening import first_graph, opening_tab
from kernelext.views.receipts import count, finding_text
from kernelext.views.text import kernel_summary, unplaced_findings

MOST_LINES = 120  # of the source, of a stage, and of all kernels together
MOST_KERNELS = 12
MOST_FINDINGS = 10  # at one line
MOST_COLUMNS = 200

_COMMENTS_AND_INDENTS = re.compile(r"/\*.*?\*/|\n\s*", re.DOTALL)
_STYLE = _COMMENTS_AND_INDENTS.sub("", Path(__file__).with_suffix(".css").read_text("utf-8"))

Colours = dict[Place, str]


def twin_html(trace: Trace) -> str:
    colours = line_colours(trace)
    graph, tab = first_graph(trace), opening_tab(trace)
    title = f"{graph.name} · {count(len(graph.nodes), 'operation')}"
    code = [_section(title, _listing(graph, colours, MOST_LINES))]
    if tab == "kernels":
        code = [*_kernels(trace, colours), *code]
    elif tab != graph.name:
        code = [_section(tab, _listing(trace.stages.computed[tab], colours, MOST_LINES)), *code]
    return (
        f'<style>{_STYLE}</style><div class="kx-twin">'
        f"<div><b>{escape(trace.framework)} for {escape(trace.target)}</b></div>"
        f"<div>{_pre(_sources(trace, colours))}</div><div>{''.join(code)}</div></div>"
    )


def _sources(trace: Trace, colours: Colours) -> Iterator[str]:
    yield from _findings(unplaced_findings(trace))
    room = MOST_LINES
    for index, source in enumerate(trace.sources):
        shown = source.lines[:room]
        if source.label and shown:
            yield f"\n<b>{escape(source.label)}</b>"
        for (number, text), spans in zip(shown, source_spans(t for _, t in shown), strict=True):
            yield _row(str(number), text, spans, colours.get(Place(index, number)))
            if index == CELL:
                yield from _findings([f for f in trace.findings if f.line == number])
        room -= len(shown)
    yield from _cut(sum(len(source.lines) for source in trace.sources) - MOST_LINES, "more line")


def _findings(findings: list[Finding]) -> Iterator[str]:
    for finding in findings[:MOST_FINDINGS]:
        yield f'<b class="kx-twin-finding">{escape(_clip(finding_text(finding), 600))}</b>'
    yield from _cut(len(findings) - MOST_FINDINGS, "more finding")


def _kernels(trace: Trace, colours: Colours) -> Iterator[str]:
    room = MOST_LINES
    shown = 0
    for kernel in trace.kernels[:MOST_KERNELS]:
        if room <= 0:
            break
        yield _section(kernel_summary(kernel), _listing(kernel, colours, room))
        room -= kernel.text.count("\n") + 1
        shown += 1
    yield from _cut(len(trace.kernels) - shown, "more kernel")


def _listing(listing: Listing, colours: Colours, room: int) -> Iterator[str]:
    """Each line beside the cell line that it came from."""
    lines = listing.text.rstrip("\n").split("\n")
    spans = Highlighter().spans(listing.language, lines[:room])
    for number, (text, line_spans) in enumerate(zip(lines, spans, strict=False), 1):
        origins = listing.links.get(number, ())
        gutter = ",".join(map(str, cell_lines(origins)))
        yield _row(_clip(gutter, 5), text, line_spans, _colour(origins, colours))
    yield from _cut(len(lines) - room, "more line")


def _colour(origins: Iterable[Origin], colours: Colours) -> str | None:
    return next((colours[origin.places[-1]] for origin in origins if origin.places), None)


def _row(gutter: str, text: str, spans: str, colour: str | None) -> str:
    code = "".join(
        escape(piece, quote=False)
        if style == "_"
        else f'<span class="kx-{style}">{escape(piece, quote=False)}</span>'
        for style, piece in pieces(_clip(text, MOST_COLUMNS), spans)
        if piece
    )
    row = f'<span class="kx-c">{gutter:>5}</span>  {code}'
    if colour is None:
        return row
    red, green, blue = bytes.fromhex(colour[1:])
    tint = f"background-color:rgba({red},{green},{blue},0.18)"
    return f'<span class="kx-twin-linked" style="{tint}">{row}</span>'


def _section(title: str, rows: Iterable[str]) -> str:
    return f"<details open><summary>{escape(title)}</summary>{_pre(rows)}</details>"


def _pre(rows: Iterable[str]) -> str:
    return "<pre>" + "\n".join(rows) + "</pre>"


def _cut(n: int, noun: str) -> list[str]:
    return [f"<i>… {count(n, noun)}: run the cell to see everything</i>"] if n > 0 else []


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
