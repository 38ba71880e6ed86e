"""This module shows a `Diff` as text, and as the static HTML that a saved notebook shows."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from kernelext.analysis.diff.operands import result_text
from kernelext.model.diff import MARKS, Diff, Text
from kernelext.support.wording import clip, count
from kernelext.views.code import pre
from kernelext.views.diff import words
from kernelext.views.diff.folds import Fold, folded
from kernelext.views.findings import finding_text
from kernelext.views.markup import card, prose, wrapped

MOST_ROWS = 60
_MOST_COLUMNS = 160

Row = tuple[str, ...]


def diff_text(diff: Diff) -> str:
    parts = [_heading(diff), *_aligned(_figures(diff)), *map(finding_text, words.findings(diff))]
    for title, rows in _tables(diff):
        parts += ["", title, *_aligned([row[1:] for row in rows])]
    if diff.text:
        title, lines = _listing(diff.text)
        parts += ["", title, *(line for _, line in lines)]
    return "\n".join(parts)


def diff_html(diff: Diff) -> str:
    """Return tables that mark each row with a character, since GitHub drops the styles."""
    findings = "".join(
        f'<p class="kx-static-finding">{prose(finding_text(each))}</p>'
        for each in words.findings(diff)
    )
    parts = [_table([("same", *row) for row in _figures(diff)]), findings]
    parts += [f"<p><b>{escape(title)}</b></p>{_table(rows)}" for title, rows in _tables(diff)]
    if diff.text:
        title, lines = _listing(diff.text)
        spans = (f'<span class="kx-{status}">{escape(line)}</span>' for status, line in lines)
        parts.append(f"<p><b>{escape(title)}</b></p>{pre(spans)}")
    body = wrapped("div", f"<b>{escape(_heading(diff))}</b>", "".join(parts))
    return card("kx-static kx-static-diff", body, "static.css", "diff/static.css")


def _heading(diff: Diff) -> str:
    return " → ".join(f"{side.label} ({words.target(side)})" for side in (diff.before, diff.after))


def _figures(diff: Diff) -> list[Row]:
    return [
        (f.name, f"{f.before} → " * (f.before != f.after) + f.after, f.change or "no change")
        for f in words.figures(diff)
    ]


def _tables(diff: Diff) -> Iterator[tuple[str, list[Row]]]:
    """Yield each table's title and rows. A row starts with its status, which isn't shown."""
    written: list[Row] = []  # a run of operations from one place names it once

    def operation(pair: Any) -> Row:
        where, source = words.source_line(diff.after if pair.after else diff.before, pair.latest)
        what = "; ".join(map(str, pair.differences)) or result_text(pair.latest.outputs)
        written.append((words.path(pair.latest), where, source))
        is_repeat = written[-2:-1] == written[-1:]
        return pair.op, what, *(("", "", "") if is_repeat else written[-1])

    def kernel(pair: Any) -> Row:
        what = "; ".join(map(str, pair.differences)) or ", ".join(pair.latest.ops)
        return pair.name, what, "backward" * pair.latest.backward, words.kernel_place(pair.latest)

    def rows(pairs: Sequence[Any], cells: Any) -> list[Row]:
        differing = [pair for pair in pairs if pair.status != "same"]
        found = [(p.status, MARKS[p.status], *cells(p)) for p in differing[:MOST_ROWS]]
        if len(differing) > MOST_ROWS:
            more = ("same", "…", f"{len(differing) - MOST_ROWS:,} more")
            found.append(more + ("",) * (len(found[0]) - len(more)))
        return [tuple(clip(cell, _MOST_COLUMNS) for cell in row) for row in found]

    if times := words.kernel_times(diff):
        yield (
            words.TIMES_TITLE,
            [("same", t.name, f"{t.before} → {t.after}", t.change) for t in times],
        )
    if diff.stages:
        title = f"Operations in {' and '.join(diff.stages)}: {words.verdict(diff.operations)}"
        yield title, rows(diff.operations, operation)
    if diff.kernels is not None:
        yield f"Kernels: {words.verdict(diff.kernels)}", rows(diff.kernels, kernel)


def _listing(text: Text) -> tuple[str, list[tuple[str, str]]]:
    """Return the title and lines of a unified diff, for a stage that has no graph."""
    pairs, lines = text.lines, []
    for at in folded(pairs, range(len(pairs)), MOST_ROWS):
        if isinstance(at, Fold):
            lines.append(("same", f"… {count(at.stop - at.start, 'line')}"))
            continue
        old, new, status = pairs[at]
        shown = [("same", new)] if status == "same" else [("removed", old), ("added", new)]
        lines += [(s, f"{MARKS[s]} {clip(line.text, _MOST_COLUMNS)}") for s, line in shown if line]
    return f"Lines of {text.after.name}: {words.verdict(pairs)}", lines


def _aligned(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(min(n, 40)) for cell, n in zip(row, widths, strict=True) if n).rstrip()
        for row in rows
    ]


def _table(rows: Iterable[Row]) -> str:
    def cells(row: Iterable[str]) -> str:
        return "".join(f'<td align="left">{escape(cell)}</td>' for cell in row)

    body = "".join(f'<tr class="kx-{status}">{cells(row)}</tr>' for status, *row in rows)
    return body and f"<table>{body}</table>"
