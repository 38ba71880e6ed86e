"""This module shows the receipt of `%%run_on` as text and HTML."""

from html import escape

from kernelext.model import Run
from kernelext.support.wording import duration
from kernelext.views.findings import finding_text, findings_html
from kernelext.views.markup import SMALL


def run_text(run: Run) -> str:
    return "\n".join([receipt(run), *map(finding_text, run.findings)])


def run_html(run: Run) -> str:
    return f'<div style="{SMALL}">{escape(receipt(run))}</div>{findings_html(run.findings)}'


def receipt(run: Run) -> str:
    # "jax.jit" already names its framework; "eager" doesn't.
    named = run.backend.startswith(run.framework)
    parts = [*filter(None, [run.host]), run.device]
    parts += [run.backend if named else f"{run.framework} {run.backend}"]
    if run.compile_seconds:
        parts.append(f"compile {duration(run.compile_seconds, rough=True)}")
    elif run.backend != "eager":
        parts.append("compile cached")
    return " · ".join([*parts, f"run {duration(run.run_seconds, rough=True)}"])
