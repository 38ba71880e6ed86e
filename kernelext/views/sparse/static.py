"""This module shows a `Layout` as text, and as the static HTML that a saved notebook shows."""

import math
from html import escape

from kernelext.model.sparse.figures import Bar, Chart
from kernelext.model.sparse.layout import Layout
from kernelext.model.sparse.timings import Table
from kernelext.model.sparse.values import brief
from kernelext.support.wording import clip
from kernelext.views.findings import finding_text, paragraphs
from kernelext.views.markup import card, image, wrapped

_SHADES = " ░▒▓█"
_MOST_SPELLED = 12  # rows or columns


def heading(layout: Layout) -> str:
    storage = layout._storage
    shape = " × ".join(f"{size:,}" for size in layout.shape) or "scalar"  # noqa: RUF001
    parts = [storage.kind, f"{shape} {layout.dtype}"]
    parts += ["blocks of {} × {}".format(*storage.block)] * (storage.block != (1, 1))  # noqa: RUF001
    for count, role in ((storage.n_batch, "batch"), (storage.n_dense, "dense")):
        parts += [f"{count} {role} ax{'i' if count == 1 else 'e'}s"] * bool(count)
    return " · ".join(parts)


def layout_text(layout: Layout) -> str:
    lines = [" · ".join(filter(None, [layout.label, heading(layout)]))]
    lines += [layout.note] * bool(layout.note) + _sketch(layout)
    for title, bars in layout._charts:
        wide = max(len(bar.label) for bar in bars)
        lines += [title, *(f"  {bar.label:{wide}}  {_ticks(bar)}{bar.text}" for bar in bars)]
    lines += _table_text(layout._table) if layout._table else []
    return "\n".join([*lines, *map(finding_text, layout.findings)])


def layout_html(layout: Layout) -> str:
    picture = image(layout.plot(), "Where the entries lie", width=440)
    findings = paragraphs(layout.findings, "kx-static-finding")
    times = _table_html(layout._table) if layout._table else ""
    note = f"<p>{escape(layout.note)}</p>" * bool(layout.note)
    top = f"<b>{escape(clip(layout.label, 80))}</b> {escape(heading(layout))}{note}{findings}"
    panes = wrapped("div", top, picture, "".join(map(_chart_html, layout._charts)) + times)
    return card("kx-static kx-static-layout", panes, "static.css")


def _chart_html(chart: Chart) -> str:
    rows = "".join(
        f"<tr><th>{escape(bar.label)}</th><td>{_bar_html(bar)}{escape(bar.text)}</td></tr>"
        for bar in chart.bars
    )
    return f"<table><caption>{escape(chart.title)}</caption>{rows}</table>"


def _table_text(table: Table) -> list[str]:
    rows = [table.head, *([_ticks(bar) + _cell_text(bar) for bar in row] for row in table.rows)]
    # A row's last cell may span the rest, so it sets no width.
    widths = [max(len(row[at]) for row in rows if at < len(row) - 1) for at in range(3)]
    lines = ("  ".join(map(str.ljust, row, [*widths, 0])).rstrip() for row in rows)
    return [table.title, *(f"  {line}" for line in (*lines, *table.notes))]


def _cell_text(bar: Bar) -> str:
    return f"skipped: {bar.text}" if bar.label == "skipped" else bar.text


def _table_html(table: Table) -> str:
    def cell(bar: Bar) -> str:
        text = escape(_cell_text(bar))
        if bar.label == "skipped":
            return f'<th colspan="3" style="white-space:normal">{text}</th>'
        return f"<td>{_bar_html(bar)}{f'<b>{text}</b>' if bar.label == 'best' else text}</td>"

    head = wrapped("th", *map(escape, table.head))
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    notes = wrapped("p", *map(escape, table.notes))
    caption = f"<caption>{escape(table.title)}</caption>"
    return f"<div><table>{caption}<tr>{head}</tr>{rows}</table>{notes}</div>"


def _bar_html(bar: Bar) -> str:
    if bar.length is None:
        return ""
    if bar.length > 1:
        return '<i class="kx-off"></i>'
    return f'<i style="--kx-length:{bar.length:.1%}"></i>'


def _ticks(bar: Bar) -> str:
    if bar.length is None:
        return ""
    return f"{'█' * 11 + '»' if bar.length > 1 else '█' * math.ceil(12 * bar.length):13}"


def _sketch(layout: Layout) -> list[str]:
    """Draw the first batch in characters: its values if they fit, or else its density."""
    storage = layout._unchanged()
    if not math.prod(storage.axes):
        return []
    if max(storage.rows, storage.columns) <= _MOST_SPELLED:
        cells: list[list[list[str]]] = [
            [[] for _ in range(storage.columns)] for _ in range(storage.rows)
        ]
        for slot, _, row, column in zip(*layout._picture.close_up(storage.whole), strict=True):
            cells[row][column].append(brief(storage.data.items[slot]))
        texts = [[clip(" + ".join(cell), 15) or "·" for cell in row] for row in cells]
        wide = max(len(text) for row in texts for text in row)
        rows = ["  ".join(text.rjust(wide) for text in row) for row in texts]
    else:
        counts = layout._picture.tile(storage.whole, 24).counts
        levels = -(-4 * counts.astype(int) // max(1, counts.max()))
        rows = ["".join(_SHADES[level] * 2 for level in row) for row in levels]
    caption = [f"the first of {storage.planes:,} batches"] if storage.planes > 1 else []
    return [f"│{row}│" for row in rows] + caption
