"""This module shows a `Recompiles` as text, and as HTML with the findings at the cell's lines."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape

from kernelext.model.recompiles import Cause, Compilation, Recompiles
from kernelext.model.source import CELL
from kernelext.support.wording import aligned, clip, count, duration
from kernelext.views.code import code_row, pre, python_rows
from kernelext.views.findings import finding_text
from kernelext.views.markup import card, prose, table, wrapped

_COLOURS = {"recompile": "#e69f00", "recompile_limit": "#e5484d", "graph_break": "#3d7fe0"}
_HEAD = ("line", "function", "arguments", "why", "time")
_AROUND, _MOST_ROWS, _MOST_OPEN = 3, 40, 8
_took = functools.partial(duration, rough=True)


def recompiles_text(report: Recompiles) -> str:
    lines = [" · ".join(heading(report))]
    for cause in report.causes:
        lines.append(finding_text(cause).removesuffix(cause.fix).rstrip())
        if note := " ".join(filter(None, [_lost(cause) and f"{_lost(cause)}.", cause.fix])):
            lines.append(f"    {note}")
    if report.compilations:
        lines += aligned([_HEAD, *map(_cells, report.compilations[:_MOST_ROWS])])
    return "\n".join([*lines, *_notes(report)])


def recompiles_html(report: Recompiles) -> str:
    verdict, *rest = map(escape, heading(report))
    parts = [f'<p><b>{verdict}</b><span class="kx-c">{"".join(f" · {r}" for r in rest)}</span></p>']
    if report.causes:
        parts.append(f'<div class="kx-again-source">{"".join(_source(report))}</div>')
    if report.compilations:
        parts.append(_table(report))
    parts += [f'<p class="kx-c">{escape(note)}</p>' for note in _notes(report)]
    return card("kx-again", "".join(parts), "recompiles.css")


def heading(report: Recompiles) -> list[str]:
    stopped = [f"stopped by {report.stopped_by}"] * bool(report.stopped_by)
    everything = (*report.compilations, *report.operations)
    if not everything:
        return ["Nothing was compiled", f"the cell took {_took(report.seconds)}", *stopped]
    again = [each for cause in report.causes for each in cause.compilations]
    recompiles = count(sum(cause.count for cause in report.causes), "recompile")
    verdict = f"{recompiles}, {_time(again)} lost" if again else "No recompiles"
    if breaks := sum(cause.kind == "graph_break" for cause in report.causes):
        verdict += f", {count(breaks, 'graph break')}"
    share = f"compiling took {_time(everything)} of the cell's {_took(report.seconds)}"
    return [verdict, share, *stopped]


def _time(compilations: Iterable[Compilation]) -> str:
    return _took(sum(each.seconds for each in compilations))


def _lost(cause: Cause) -> str:
    return f"{_took(cause.seconds)} lost" if cause.count else ""


def _notes(report: Recompiles) -> Iterator[str]:
    if (more := len(report.compilations) - _MOST_ROWS) > 0:
        yield f"The list leaves out {count(more, 'more compilation')}; -o NAME keeps them all."
    if report.operations:
        names = Counter(each.function for each in report.operations)
        listed = ", ".join(f"{name}{f' ({n})' * (n > 1)}" for name, n in names.most_common(4))
        yield (
            f"Outside jit, JAX compiled {count(len(report.operations), 'operation')} of its own "
            f"in {_time(report.operations)}: {listed}{', …' * (len(names) > 4)}"
        )


def _cells(each: Compilation) -> tuple[str, ...]:
    why = ", ".join(dict.fromkeys(change.what for change in each.changes)) or "first"
    line = str(each.line or "")
    return line, each.function, clip(each.arguments, 90), why, _took(each.seconds)


def _table(report: Recompiles) -> str:
    shown = report.compilations[:_MOST_ROWS]
    longest = max(each.seconds for each in shown) or 1
    rows = []
    for each in shown:
        line, function, arguments, why, time = map(escape, _cells(each))
        kind = "kx-again-lost" if each.changes else "kx-c"
        rows.append(
            f'<td class="kx-c">{line}</td><td><code>{function}</code></td>'
            f'<td><code>{arguments}</code></td><td class="{kind}">{why}</td><td>{time}</td>'
            f'<td class="{kind}"><i style="width:{each.seconds / longest:.0%}"></i></td>'
        )
    return (
        f'<details class="kx-again-list"{" open" * (len(shown) <= _MOST_OPEN)}>'
        f"<summary>{count(len(report.compilations), 'compilation')}</summary>"
        f"{table(wrapped('th', *_HEAD, ''), rows)}</details>"
    )


def _source(report: Recompiles) -> Iterator[str]:
    """Yield the HTML of the lines that are near a finding, with each finding below its line."""
    lines = report.sources[CELL].lines
    numbers = {number for number, _ in lines}
    yield from (_finding(cause) for cause in report.causes if cause.line not in numbers)
    colours = {cause.line: _COLOURS.get(cause.kind) for cause in reversed(report.causes)}
    near = {n + step for n in colours if n for step in range(-_AROUND, _AROUND + 1)}
    rows: list[str] = []
    for (number, _), row in zip(lines, python_rows(lines, colours), strict=True):
        if number in near:
            rows.append(row)
        elif number - 1 in near:
            rows.append(code_row("⋯", "", "", None))
        if here := [cause for cause in report.causes if cause.line == number]:
            yield pre(rows) + "".join(map(_finding, here))
            rows = []
    yield pre(rows) * bool(rows)


def _finding(cause: Cause) -> str:
    label = " · ".join(filter(None, [cause.kind.replace("_", " "), _lost(cause)]))
    body = f"<p><b>{label}</b> &ensp;{prose(cause.summary)}</p>"
    if cause.fix:
        body += f'<p class="kx-again-fix">{prose(cause.fix)}</p>'
    if cause.details:
        words = escape(clip(cause.details, 4000))
        body += f"<details><summary>Dynamo's words</summary><pre>{words}</pre></details>"
    return f'<div class="kx-again-finding kx-again-{escape(cause.kind)}">{body}</div>'
