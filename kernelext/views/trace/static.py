"""This module shows a `Trace` as static HTML, for a notebook that has no kernel running.

An untrusted notebook and GitHub strip <style>, so structure comes from plain tags, and the colours
that link code to source are inline.
"""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import chain, repeat

from kernelext.model import Finding, Trace
from kernelext.model.source import cell_lines
from kernelext.model.stage import Listing
from kernelext.support.wording import clip, count
from kernelext.views.code import Colours, code_row, line_colours, pre, source_rows
from kernelext.views.findings import finding_text
from kernelext.views.highlight import Highlighter, language_of
from kernelext.views.markup import card, prose, wrapped
from kernelext.views.trace import answers
from kernelext.views.trace.opening import (
    findings_by_line,
    first_graph,
    opening_tab,
    own_sources,
    shown_targets,
)
from kernelext.views.trace.outline import outline
from kernelext.views.trace.table import FEW, WORDS, kernel_tables
from kernelext.views.trace.text import ON_REQUEST, excerpt, heading, kernel_summary, target_summary

MOST_LINES = 120  # of the source, of a stage, and of a target's kernels together
MOST_FINDINGS = 10  # at one line


def static_html(trace: Trace) -> str:
    answer = _answers(trace)  # first, since an estimate may add a finding
    colours = line_colours(trace.origins)
    graph, shown = first_graph(trace), shown_targets(trace)
    whose = f" for {trace.target}" * any(each.own_first_stage for each in trace.beside)
    title = f"{graph.name}{whose} · {count(len(graph.nodes), 'operation')}"
    shared = _section(title, _listing(graph, colours, MOST_LINES))
    if groups := outline(graph):
        shared = _section("structure", (f"  {escape(clip(row, 200))}" for row in groups)) + shared
    columns = ["".join(_code(each, colours)) for each in shown]
    source = pre(_sources(trace, colours))
    if len(shown) > 1 and any(columns):
        notes, classes = "", "kx-static kx-static-several"
        sides = "".join(
            f"<div><p><b>{escape(target_summary(each))}</b></p>{code}</div>"
            for each, code in zip(shown, columns, strict=True)
        )
        body = f'<div class="kx-static-columns">{sides}</div><div>{shared}</div>'
    else:
        notes = "".join(f" · {target_summary(each)}" for each in shown if not each.attached)
        classes, body = "kx-static", f"<div>{columns[0]}{shared}</div>"
    tables = "".join(_table(*each) for each in kernel_tables(trace))
    top = f"{answer}{tables}<b>{escape(heading(trace))}</b>{escape(notes)}"
    return card(classes, wrapped("div", top, source) + body, "static.css")


def _answers(trace: Trace) -> str:
    if not (found := answers.answers(trace)):
        return ""
    rows = (
        f"<th>{escape(name)}</th>{wrapped('td', *map(escape, cells))}" for name, *cells in found
    )
    note = prose(" ".join(answers.caveats(trace)))
    return (
        f'<div class="kx-static-answers"><table>{wrapped("tr", *rows)}</table><i>{note}</i></div>'
    )


def _table(title: str, rows: list[list[str]]) -> str:
    # An attribute aligns the figures, since it outlives the style sheet.
    sides = ["left" if name in WORDS[1:] else "right" for name in rows[0]] if rows else []
    lines = (
        "".join(
            f'<{tag} align="{side}">{escape(cell)}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        for tag, row in zip(chain(["th"], repeat("td")), rows, strict=False)
    )
    table = f"<table>{wrapped('tr', *lines)}</table>"
    return f'{escape(title)}<div class="kx-static-kernels">{table}</div>'


def _code(trace: Trace, colours: Colours) -> Iterator[str]:
    """Yield what a target opens on, unless that is the first stage, which all targets share."""
    tab = opening_tab(trace)
    if tab == "kernels":
        yield from _kernels(trace, colours)
    elif tab != first_graph(trace).name:
        yield _section(tab, _listing(trace.stages.computed[tab], colours, MOST_LINES))


def _sources(trace: Trace, colours: Colours) -> Iterator[str]:
    findings, boundaries = findings_by_line(trace), answers.dearest_boundaries(trace)

    def below(line: int) -> Iterator[str]:
        yield from _findings(findings[line])
        if line in boundaries:
            yield f'<i class="kx-static-boundary">{prose(boundaries[line])}</i>'

    yield from _findings(findings[None])
    room = MOST_LINES
    for index, source in own_sources(trace):
        yield from source_rows(index, source, max(0, room), colours, below)
        room -= len(source.lines)
    yield from _cut(-room, "more line")


def _findings(findings: list[Finding]) -> Iterator[str]:
    for finding in findings[:MOST_FINDINGS]:
        yield f'<b class="kx-static-finding">{escape(clip(finding_text(finding), 600))}</b>'
    yield from _cut(len(findings) - MOST_FINDINGS, "more finding")


def _kernels(trace: Trace, colours: Colours) -> Iterator[str]:
    if len(trace.kernels) > FEW:
        yield f'<i class="kx-static-boundary">{escape(ON_REQUEST)}</i>'
        return
    room = MOST_LINES
    for index, kernel in enumerate(trace.kernels):
        if room <= 0:
            yield from _cut(len(trace.kernels) - index, "more kernel")
            return
        rows = list(_listing(kernel, colours, room))
        yield _section(f"[{index}] {kernel_summary(kernel)}", rows)
        room -= len(rows)


def _listing(listing: Listing, colours: Colours, room: int) -> Iterator[str]:
    """Yield each line of generated code beside the number of the cell line that it came from."""
    rows, more = excerpt(listing, room)
    spans = Highlighter().spans(language_of(listing), (text for _, text in rows))
    for (number, text), line_spans in zip(rows, spans, strict=True):
        origins = listing.links.get(number, ())
        gutter = ",".join(map(str, cell_lines(origins)))
        shown = line_spans if number else f"{len(text)}c"
        colour = next((colours[origin.places[-1]] for origin in origins if origin.places), None)
        yield code_row(clip(gutter, 5), text, shown, colour)
    yield from _cut(more, "more line")


def _section(title: str, rows: Iterable[str]) -> str:
    return f"<details open><summary>{escape(title)}</summary>{pre(rows)}</details>"


def _cut(n: int, noun: str) -> list[str]:
    return [f"<i>… {count(n, noun)}: run the cell to see everything</i>"] if n > 0 else []
