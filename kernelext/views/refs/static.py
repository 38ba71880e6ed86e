"""This module shows a `Refs` as text, and as the static HTML that a saved notebook shows."""

from collections.abc import Iterator
from html import escape

import numpy as np

from kernelext.model.refs import Event, Refs
from kernelext.model.source import CELL
from kernelext.support.wording import aligned, clip, count
from kernelext.views.code import pre
from kernelext.views.colours import Colours, line_colours
from kernelext.views.findings import finding_text
from kernelext.views.markup import prose, style
from kernelext.views.refs import words
from kernelext.views.sources import source_rows

MOST_EVENTS = 40
MOST_LANES = 12
MOST_LINES = 120
_MOST_VALUES = 4
_MARKS = {"read": "○", "write": "●", "accumulate": "+"}
_LEGEND = "  ".join(f"{mark} {kind}" for kind, mark in _MARKS.items())
_COLUMNS = ("", "line", "when", "access", "block", "values")


def refs_text(refs: Refs) -> str:
    findings = list(map(finding_text, refs.findings))
    if not refs.events:
        return "\n".join([_nothing(refs)] * (not findings) + findings)
    lanes = [f"{label}  {''.join(m for m, _ in marks)}" for label, marks in _lanes(refs)]
    rows = aligned(_table(refs))
    return "\n".join([f"{words.heading(refs)}  ({_LEGEND})", *lanes, *rows, *_cut(refs), *findings])


def refs_html(refs: Refs) -> str:
    colours = line_colours(refs.origins)

    def tinted(mark: str, event: Event | None) -> str:
        colour = event and event.origin.places and colours[event.origin.places[-1]]
        return f'<b style="color:{colour}">{mark}</b>' if colour else mark

    lanes = [
        f"{escape(label)}  {''.join(tinted(*m) for m in marks)}" for label, marks in _lanes(refs)
    ]
    head, *rows = _table(refs)
    table = "".join(f"<th>{title}</th>" for title in head).join(["<tr>", "</tr>"])
    table += "".join(f"<tr>{''.join(f'<td>{escape(c)}</td>' for c in row)}</tr>" for row in rows)
    cut = "".join(f"<p><i>{note}</i></p>" for note in _cut(refs))
    return (
        f'{style("static.css", "refs/static.css")}<div class="kx-card kx-static kx-static-refs">'
        f"<div><b>{words.heading(refs)}</b> <span>{_LEGEND}</span>{pre(lanes)}</div>"
        f"<div>{pre(_source(refs, colours))}</div><div><table>{table}</table>{cut}</div></div>"
    )


def _nothing(refs: Refs) -> str:
    if refs.lanes:
        return f"Nothing in this cell reads or writes {', '.join(f'`{n}`' for n in refs.lanes)}."
    return "This cell uses no Refs. Make one with jax.new_ref, or call a Pallas kernel."


def _lanes(refs: Refs) -> Iterator[tuple[str, list[tuple[str, Event | None]]]]:
    lanes = list(refs.lanes.values())[:MOST_LANES]
    labels = [f"{clip(lane.name, 30)} {words.lane_type(lane)}" for lane in lanes]
    for lane, label in zip(lanes, labels, strict=True):
        yield (
            label.ljust(max(map(len, labels))),
            [
                (_MARKS[event.kind], event) if event.ref == lane.name else ("·", None)
                for event in refs.events[:MOST_EVENTS]
            ],
        )


def _table(refs: Refs) -> list[tuple[str, ...]]:
    """Return the table of events, with a row of titles and without the columns that are empty."""
    rows = [
        (
            str(number),
            str(event.line or ""),
            ", ".join(filter(None, [str(event.turn), "backward" * event.backward])),
            clip(f"{event.kind} {event.ref}{event.index}", 60),
            words.block_text(event.block) if event.block else "",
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
    sides = [
        event.values(index, after=after) for after in [False, True][: 1 + (event.kind != "read")]
    ]
    return " → ".join(" ".join([*map(words.brief, side), *more]) for side in sides)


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
