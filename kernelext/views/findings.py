"""This module renders a finding as a line of text or of HTML."""

from collections.abc import Iterable
from html import escape

from kernelext.model import Finding
from kernelext.views.markup import prose

_BARRED = "font-size:12px;white-space:pre-wrap;padding:2px 6px;border-left:3px solid #e69f00"


def finding_text(finding: Finding) -> str:
    return f"! {_sentence(finding)}"


def paragraphs(findings: Iterable[Finding], css_class: str) -> str:
    return "".join(f'<p class="{css_class}">{prose(_sentence(each))}</p>' for each in findings)


def findings_html(findings: Iterable[Finding]) -> str:
    """Render findings with inline styles, for a view that has no style sheet."""
    return "".join(f'<div style="{_BARRED}">{escape(_sentence(each))}</div>' for each in findings)


def _sentence(finding: Finding) -> str:
    where = "" if finding.line is None else f"line {finding.line}: "
    return f"{where}{finding.kind}: {finding.message}"


def without_repeats(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Leave out a refusal that is also given as the reason why there are no kernels."""
    reasons = " ".join(each.message for each in findings if each.kind == "unavailable")
    return tuple(f for f in findings if not (f.kind == "unsupported" and f.message in reasons))
