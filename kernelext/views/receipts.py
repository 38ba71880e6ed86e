"""The small results, as text and HTML: a run's receipt, the table of devices, and findings."""

import json
from collections.abc import Iterable
from html import escape

from kernelext.model import Devices, Finding, Run

# Inline styles and no colours of their own: they suit any theme, and an untrusted notebook.
_SMALL = "font-size:12px;opacity:0.75"
_LEFT = "text-align:left"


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
    rows = [("framework", "device", "description"), *_device_rows(devices)]
    first, second = (max(len(row[i]) for row in rows) for i in (0, 1))
    table = [f"{a:{first}}  {b:{second}}  {c}".rstrip() for a, b, c in rows] if devices.rows else []
    return "\n".join([*table, *_notes(devices), *map(finding_text, devices.findings)])


def devices_html(devices: Devices) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "".join(f'<{tag} style="{_LEFT}">{escape(c)}</{tag}>' for c in cells)

    head = f"<tr>{row('th', ('framework', 'device', 'description'))}</tr>"
    rows = enumerate(_device_rows(devices))
    body = "".join(f"<tr{selectable(row=at)}>{row('td', cells)}</tr>" for at, cells in rows)
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if devices.rows else ""
    notes = "".join(f'<div style="{_SMALL}">{escape(note)}</div>' for note in _notes(devices))
    return table + notes + _findings_html(devices.findings)


def receipt(run: Run) -> str:
    # "jax.jit" already names its framework; "eager" doesn't.
    named = run.backend.startswith(run.framework)
    parts = [run.device, run.backend if named else f"{run.framework} {run.backend}"]
    if run.compile_seconds:
        parts.append(f"compile {duration(run.compile_seconds)}")
    elif run.backend != "eager":
        parts.append("compile cached")
    return " · ".join([*parts, f"run {duration(run.run_seconds)}"])


def _device_rows(devices: Devices) -> list[tuple[str, str, str]]:
    return [(row.framework, row.name, row.description) for row in devices.rows]


def _notes(devices: Devices) -> list[str]:
    return [f"{framework}: {state}" for framework, state in devices.notes]


def _findings_html(findings: Iterable[Finding]) -> str:
    style = "font-size:12px;white-space:pre-wrap;padding:2px 6px;border-left:3px solid #e69f00"
    return "".join(f'<div style="{style}">{escape(finding_text(f)[2:])}</div>' for f in findings)
