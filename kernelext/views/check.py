"""This module shows a `Check` as text and as static HTML."""

import base64
from collections.abc import Iterator
from html import escape

from kernelext.model import Check, CheckRow, Finding, Mismatch
from kernelext.model.source import CELL
from kernelext.support.wording import aligned, count
from kernelext.views import mismatches
from kernelext.views.code import code_row, pre, python_rows
from kernelext.views.findings import finding_text, paragraphs
from kernelext.views.highlight import Highlighter, language_of
from kernelext.views.markup import card, image, prose, table, wrapped

_MARKS = {"match": "✓", "mismatch": "✗", "undefined": "?", "unavailable": "·"}
_COLOURS = {"match": "#12a884", "mismatch": "#e5484d", "undefined": "#e69f00"}
_WRONG = {"mismatch": "Not the same as eager", "undefined": "Right only by luck, if at all"}
_WRONG_CANDIDATE = "Not the same under every autotuning candidate"
_HEAD = ("target", "result", "run", "launched", "largest error")
_AROUND, _MOST_LINES = 3, 16
_LARGEST_LINK = 100_000  # characters: a script in a link is saved with the notebook


def check_text(check: Check) -> str:
    lines = [verdict(check) + _where(check), *aligned([_HEAD, *map(_cells, check.rows)])]
    for at, row in enumerate(check.rows):
        lines += [f"\n{row.target}: {_message(row)}"] * bool(row.message)
        lines += [f"{n:4} | {text}" for n, text in _source(check, row) if n == row.line]
        if row.kernel:
            lines.append(_kernel_title(row))
            lines += [f"{n:4} | {text}" for n, text in _kernel(row) if n in row.kernel_lines[:8]]
        if row.mismatch:
            lines.append(", ".join(" ".join(pair) for pair in _worst(row, row.mismatch)))
            lines += mismatches.sketch(row.mismatch) if row.mismatch.shape else []
        lines += [f"For a bug report, with -o c: c.rows[{at}].script"] * bool(row.script)
    return "\n".join([*lines, *map(finding_text, _others(check))])


def check_html(check: Check) -> str:
    rows = table(wrapped("th", *_HEAD, ""), map(_table_row, check.rows))
    details = "".join(_details(check, row, at) for at, row in enumerate(check.rows))
    findings = paragraphs(_others(check), "kx-check-finding")
    title = f"<p><b>{escape(verdict(check))}</b>{escape(_where(check))}</p>"
    return card("kx-check", title + rows + details + findings, "check.css")


def _where(check: Check) -> str:
    return f" (on {check.host})" * bool(check.host)


def verdict(check: Check) -> str:
    verdicts = [
        f"{words}: {', '.join(targets)}"
        for status, words in _WRONG.items()
        if (targets := [row.target for row in check.rows if row.status == status])
    ]
    if any(row.status == "mismatch" and row.against != "eager" for row in check.rows):
        verdicts[0] = verdicts[0].replace(_WRONG["mismatch"], _WRONG_CANDIDATE)
    if verdicts:
        return ". ".join(verdicts)
    if not check.ok:
        return "Nothing was checked"
    if own := [name for row in check.rows for name in row.own_kernels]:
        return f"No fault found in {_first_of(own)}"
    labels = [label for row in check.rows for label in row.compared]
    return f"The same as eager: {_first_of(labels) or 'no arrays'}"


def _first_of(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _cells(row: CheckRow) -> tuple[str, ...]:
    status = f"{_MARKS[row.status]} {row.status}"
    if row.status == "unavailable":
        return row.target, status, "", "", ""
    launched = count(row.kernels_run, "kernel")
    if row.library_calls:
        launched += f", {count(row.library_calls, 'library call')}{' on the CPU' * row.emulated}"
    error = "" if row.max_abs_error is None else f"{row.max_abs_error:.2g}"
    return row.target, status, "emulated" if row.emulated else "on the device", launched, error


def _message(row: CheckRow) -> str:
    return f"Line {row.line}: {row.message}" if row.line else row.message


def _has_details(row: CheckRow) -> bool:
    return bool(row.kernel or row.mismatch or row.script)


def _table_row(row: CheckRow) -> str:
    target, status, *rest = map(escape, _cells(row))
    colour = _COLOURS.get(row.status, "inherit")
    start = f'<td><b>{target}</b></td><td style="color:{colour}"><b>{status}</b></td>'
    note = "" if _has_details(row) else prose(_message(row))
    if row.status == "unavailable":
        return f'{start}<td colspan="4" class="kx-check-note">{note}</td>'
    return f'{start}{wrapped("td", *rest)}<td class="kx-check-note">{note}</td>'


def _details(check: Check, row: CheckRow, at: int) -> str:
    if not _has_details(row):
        return ""
    colour = _COLOURS.get(row.status, _COLOURS["undefined"])
    source = _source(check, row)
    code = pre(python_rows(source, {row.line: colour})) if source else ""
    if row.kernel:
        lines = list(_kernel(row))
        spans = Highlighter().spans(language_of(row.kernel), (text for _, text in lines))
        code += f"<p>{escape(_kernel_title(row))}</p>" + pre(
            code_row(str(n or ""), text, each, colour if n in row.kernel_lines else None)
            for (n, text), each in zip(lines, spans, strict=True)
        )
    side = _picture(row, row.mismatch) if row.mismatch else ""
    return (
        f'<div class="kx-check-details"><p><b>{escape(row.target)}</b> · {prose(_message(row))}</p>'
        f"<div><div>{code}</div>{side}</div>{_script(row, at)}</div>"
    )


def _source(check: Check, row: CheckRow) -> list[tuple[int, str]]:
    lines = check.sources[CELL].lines
    if row.line is None:  # no one line is at fault
        return list(lines[:_MOST_LINES])
    return [(n, text) for n, text in lines if abs(n - row.line) <= _AROUND]


def _kernel_title(row: CheckRow) -> str:
    assert row.kernel
    which = "The first kernel that diverges" if row.mismatch else "In the kernel"
    return f"{which}: {row.kernel.name}{', of the backward pass' * row.kernel.backward}"


def _kernel(row: CheckRow) -> Iterator[tuple[int, str]]:
    """Yield the kernel's faulty lines and their neighbours, with a line numbered 0 for each gap."""
    assert row.kernel
    lines = row.kernel.text.split("\n")
    marked = row.kernel_lines or sorted(row.kernel.links)[:1] or [1]
    near = {n + step for n in marked for step in range(-_AROUND, _AROUND + 1)}
    shown = sorted(near.intersection(range(1, len(lines) + 1)))[:_MOST_LINES]
    texts = [lines[n - 1] for n in shown]
    indent = min((len(text) - len(text.lstrip()) for text in texts if text.strip()), default=0)
    for before, n, text in zip([None, *shown], shown, texts, strict=False):
        yield from [(0, "⋯")] * (before is not None and n > before + 1)
        yield n, text[indent:]


def _worst(row: CheckRow, mismatch: Mismatch) -> list[tuple[str, str]]:
    index = f"[{', '.join(map(str, mismatch.index))}]" * bool(mismatch.index)
    ours = row.target if row.against == "eager" else "this candidate"
    values = {ours: mismatch.got, row.against: mismatch.expected, "in float64": mismatch.exact}
    digits = 17 if mismatch.dtype in ("float64", "complex128") else 8
    return [("worst element", mismatch.output + index)] + [
        (name, str(value) if isinstance(value, int) else f"{value:.{digits}g}")
        for name, value in values.items()
        if value is not None
    ]


def _picture(row: CheckRow, mismatch: Mismatch) -> str:
    rows = "".join(
        f"<tr><th>{escape(name)}</th><td><code>{escape(value)}</code></td></tr>"
        for name, value in _worst(row, mismatch)
    )
    picture = image(mismatches.plot(mismatch), "Where the errors lie") if mismatch.shape else ""
    return f"<div><table>{rows}</table>{picture}</div>"


def _script(row: CheckRow, at: int) -> str:
    if not row.script:
        return ""
    field = f"<code>c.rows[{at}].script</code> with <code>-o c</code>"
    if len(row.script) <= _LARGEST_LINK:
        data = base64.b64encode(row.script.encode(errors="replace")).decode()
        link = f'<a download="repro.py" href="data:text/x-python;base64,{data}">download it</a>'
        field = f"{link}, or read {field}"
    return f'<p class="kx-check-note">A standalone script for a bug report: {field}.</p>'


def _others(check: Check) -> list[Finding]:
    """Return the findings that no row of the table has already reported."""
    return [finding for finding in check.findings if finding.kind not in _MARKS]
