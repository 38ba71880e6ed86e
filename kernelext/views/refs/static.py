"""This module shows a `Refs` as text, and as the static HTML that a saved notebook shows."""

from collections.abc import Callable, Iterator
from html import escape

import numpy as np

from kernelext.model.refs import Event, Refs
from kernelext.model.source import CELL
from kernelext.support.wording import aligned, clip, count, short_type
from kernelext.views.code import Colours, line_colours, pre, source_rows
from kernelext.views.findings import finding_text
from kernelext.views.markup import card, prose, wrapped
from kernelext.views.refs.digits import brief

MOST_EVENTS = 40
MOST_LANES = 12
MOST_LINES = 120
_MOST_VALUES = 4
_MARKS = {"read": "○", "write": "●", "accumulate": "+"}
_LEGEND = "  ".join(f"{mark} {kind}" for kind, mark in _MARKS.items())
_COLUMNS = ("", "line", "when", "access", "block", "values")


def heading(refs: Refs) -> str:
    return f"{count(len(refs.lanes), 'Ref')} · {count(len(refs.events), 'event')}"


def refs_text(refs: Refs) -> str:
    findings = list(map(finding_text, refs.findings))
    if not refs.events:
        return "\n".join([_nothing(refs)] * (not findings) + findings)
    lanes = _lanes(refs, str, lambda event: _MARKS[event.kind])
    rows = aligned(_table(refs))
    return "\n".join([f"{heading(refs)}  ({_LEGEND})", *lanes, *rows, *_cut(refs), *findings])


def refs_html(refs: Refs) -> str:
    colours = line_colours(refs.origins)

    def tinted(event: Event) -> str:
        mark, places = _MARKS[event.kind], event.origin.places
        return f'<b style="color:{colours[places[-1]]}">{mark}</b>' if places else mark

    top = f"<b>{heading(refs)}</b> <span>{_LEGEND}</span>{pre(_lanes(refs, escape, tinted))}"
    head, *rows = _table(refs)
    table = wrapped("tr", wrapped("th", *head), *(wrapped("td", *map(escape, r)) for r in rows))
    cut = "".join(f"<p><i>{note}</i></p>" for note in _cut(refs))
    panes = wrapped("div", top, pre(_source(refs, colours)), f"<table>{table}</table>{cut}")
    return card("kx-static kx-static-refs", panes, "static.css", "refs/static.css")


def _nothing(refs: Refs) -> str:
    if refs.lanes:
        return f"Nothing in this cell reads or writes {', '.join(f'`{n}`' for n in refs.lanes)}."
    return "This cell uses no Refs. Make one with jax.new_ref, or call a Pallas kernel."


def _lanes(refs: Refs, quote: Callable[[str], str], mark: Callable[[Event], str]) -> Iterator[str]:
    """Yield a line for each Ref: its label, and a mark for each event that accesses it."""
    lanes = list(refs.lanes.values())[:MOST_LANES]
    labels = [f"{clip(lane.name, 30)} {short_type(lane.dtype, lane.shape)}" for lane in lanes]
    for lane, label in zip(lanes, labels, strict=True):
        marks = (mark(e) if e.ref == lane.name else "·" for e in refs.events[:MOST_EVENTS])
        yield f"{quote(label.ljust(max(map(len, labels))))}  {''.join(marks)}"


def _table(refs: Refs) -> list[tuple[str, ...]]:
    """Return the table of events, with a row of titles and without the columns that are empty."""
    rows = [
        (
            str(number),
            str(event.line or ""),
            ", ".join(filter(None, [str(event.turn), "backward" * event.backward])),
            clip(f"{event.kind} {event.ref}{event.index}", 60),
            f"[{', '.join(f'{a}:{b}' for a, b in event.block)}]" if event.block else "",
            _values(event),
        )
        for number, event in enumerate(refs.events[:MOST_EVENTS])
    ]
    filled = [at for at in range(len(_COLUMNS)) if any(row[at] for row in rows)]
    return [tuple(row[at] for at in filled) for row in [_COLUMNS, *rows]]


def _values(event: Event) -> str:
    """Spell the first few values that an event touched and, for a write, what they became."""
    elements, shape = event.elements, event._history.shape
    if not elements.size:
        return "nothing"
    index = np.unravel_index(elements[:_MOST_VALUES], shape) if shape else None
    more = ["…"] * (elements.size > _MOST_VALUES)
    moments = [False] if event.kind == "read" else [False, True]
    sides = [event.values(index, after=after) for after in moments]
    return " → ".join(" ".join([*side, *more]) for side in zip(*map(brief, *sides), strict=True))


def _cut(refs: Refs) -> list[str]:
    over = {"more event": len(refs.events) - MOST_EVENTS, "more Ref": len(refs.lanes) - MOST_LANES}
    return [f"… {count(n, noun)}" for noun, n in over.items() if n > 0]


def _source(refs: Refs, colours: Colours) -> Iterator[str]:
    def findings(lines: set[int | None]) -> Iterator[str]:
        for finding in refs.findings:
            if finding.line in lines:
                yield f'<b class="kx-static-finding">{prose(finding_text(finding))}</b>'

    shown = {number for number, _ in refs.sources[CELL].lines[:MOST_LINES]}
    yield from findings({finding.line for finding in refs.findings} - shown)
    for index, source in enumerate(refs.sources):
        yield from source_rows(index, source, MOST_LINES, colours, lambda line: findings({line}))
        if len(source.lines) > MOST_LINES:
            yield f"<i>… {count(len(source.lines) - MOST_LINES, 'more line')}</i>"
