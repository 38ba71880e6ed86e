"""The small results, as text and HTML: a run's receipt, the table of devices, and findings."""

import collections
import json
from collections.abc import Iterable
from html import escape

from kernelext.model import Devices, Finding, Run

Row = tuple[str, ...]

# Inline styles and no colours of their own: they suit any theme, and an untrusted notebook.
_SMALL = "font-size:12px;opacity:0.75"
_LEFT = "text-align:left"
_DEVICE_HEAD = ("framework", "device", "description")
_TARGET_HEAD = ("framework", "target", "missing", "to get it")


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{value:.0f} {unit}" if value >= 10 else f"{value:.2g} {unit}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def selectable(**selection: object) -> str:
    """The attribute with which a click in a `Card` selects an element."""
    return f' data-select="{escape(json.dumps(selection))}"'


def finding_text(finding: Finding) -> str:
    where = "" if finding.line is None else f"line {finding.line}: "
    return f"! {where}{finding.kind}: {finding.message}"


def run_text(run: Run) -> str:
    return "\n".join([receipt(run), *map(finding_text, run.findings)])


def run_html(run: Run) -> str:
    return f'<div style="{_SMALL}">{escape(receipt(run))}</div>{_findings_html(run.findings)}'


def devices_text(devices: Devices) -> str:
    tables = ["\n".join(_aligned(table)) for table in _tables(devices)]
    notes = "\n".join([*_notes(devices), *map(finding_text, devices.findings)])
    return "\n\n".join([*tables, notes])


def devices_html(devices: Devices) -> str:
    def row(tag: str, cells: Iterable[str], attribute: str = "") -> str:
        inner = "".join(f'<{tag} style="{_LEFT}">{cell}</{tag}>' for cell in cells)
        return f"<tr{attribute}>{inner}</tr>"

    html = ""
    for head, *rows in _tables(devices):
        html += f'<table style="margin-left:0"><thead>{row("th", head)}</thead><tbody>'
        for at, cells in enumerate(rows):
            *start, last = map(escape, cells)
            if head == _DEVICE_HEAD:
                html += row("td", [*start, last], selectable(row=at))
            else:
                html += row("td", [*start, last and f"<code>{last}</code>"])
        html += "</tbody></table>"
    notes = "".join(f'<div style="{_SMALL}">{escape(note)}</div>' for note in _notes(devices))
    return html + notes + _findings_html(devices.findings)


def receipt(run: Run) -> str:
    # "jax.jit" already names its framework; "eager" doesn't.
    named = run.backend.startswith(run.framework)
    parts = [run.device, run.backend if named else f"{run.framework} {run.backend}"]
    if run.compile_seconds:
        parts.append(f"compile {duration(run.compile_seconds)}")
    elif run.backend != "eager":
        parts.append("compile cached")
    return " · ".join([*parts, f"run {duration(run.run_seconds)}"])


def _tables(devices: Devices) -> list[list[Row]]:
    """The devices, and the targets. Targets in the same state share a row."""
    attached = [(row.framework, row.name, row.description) for row in devices.rows]
    alike = collections.defaultdict(list)
    for each in devices.targets:
        states = [(f"{need.part} ({need.reason})", need.command or "") for need in each.needs]
        for state in states or [("nothing", "")]:
            alike[each.framework, state].append(each.target)
    targets = [(framework, ", ".join(names), *state) for (framework, state), names in alike.items()]
    tables: list[list[Row]] = [[_DEVICE_HEAD, *attached], [_TARGET_HEAD, *targets]]
    return [table for table in tables if len(table) > 1]


def _aligned(table: list[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _notes(devices: Devices) -> list[str]:
    return [f"{framework}: {state}" for framework, state in devices.notes]


def _findings_html(findings: Iterable[Finding]) -> str:
    style = "font-size:12px;white-space:pre-wrap;padding:2px 6px;border-left:3px solid #e69f00"
    return "".join(f'<div style="{style}">{escape(finding_text(f)[2:])}</div>' for f in findings)
