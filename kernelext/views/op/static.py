"""This module shows an operator's page and the index as static HTML, for a saved notebook."""

from html import escape

from kernelext.model.op import Index, Op
from kernelext.support.wording import count
from kernelext.views.code import code_row, pre
from kernelext.views.highlight import Highlighter
from kernelext.views.markup import card, prose, wrapped
from kernelext.views.op.text import groups, kind_of, summary

MOST_LINES = 40  # of each rule and stage: a saved notebook holds them all
MOST_NAMES = 120


def op_html(op: Op) -> str:
    about = [f"<p><code>{escape(op.schema)}</code></p>"] * bool(op.schema)
    about += [f"<p>{prose(text)}</p>"] if (text := summary(op)) else []
    about += [f'<p class="kx-op-finding">{prose(finding.message)}</p>' for finding in op.findings]
    if len(op.overloads) > 1:
        names = ", ".join(name.rpartition(".")[2] for name in op.overloads)
        about.append(f"<p>Overloads: {escape(names)}</p>")
    if "inductor" not in op.pending and op.inductor:
        about.append(f"<p>{escape(op.inductor.message)}</p>")
    sections = []
    if "sample" not in op.pending and op.sample:
        title = "Your call" if op.own_call else "Sample call"
        sections.append(_section(title, _code("python", op.sample), True))
    for name, stage in op.stages.computed.items():
        sections.append(_section(name, _code(stage.language, stage.text), True))
    for rule in op.rules.values():
        if rule.source:
            note = f"<p>{prose(rule.note)}</p>" * bool(rule.note)
            sections.append(_section(rule.name, note + _code("python", rule.source), not sections))
        else:
            sections.append(f"<p><b>{escape(rule.name)}</b>: {prose(rule.note)}</p>")
    if later := [name for name in op.stages if name not in op.stages.computed]:
        about.append(f"<p><i>Run the cell to see {escape(', '.join(later))}.</i></p>")
    return _card(op.name, kind_of(op), "".join(about + sections))


def index_html(index: Index) -> str:
    sections = []
    for title, names in groups(index).items():
        left_out = len(names) - MOST_NAMES
        more = f" <i>… {count(left_out, 'more name')}</i>" if left_out > 0 else ""
        listed = f"<p><code>{escape(', '.join(names[:MOST_NAMES]))}</code>{more}</p>"
        sections.append(_section(f"{title} · {len(names):,}", listed, True))
    return _card("Operators", "run the cell to search them", "".join(sections))


def _card(title: str, subtitle: str, body: str) -> str:
    panes = wrapped("div", f"<b>{escape(title)}</b> · {escape(subtitle)}", body)
    return card("kx-static kx-static-op", panes, "static.css", "op/static.css")


def _section(title: str, body: str, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{body}</details>"


def _code(language: str, text: str) -> str:
    lines = text.split("\n")
    shown = lines[:MOST_LINES]
    spans = Highlighter().spans(language, shown)
    rows = [code_row("", line, own, None) for line, own in zip(shown, spans, strict=True)]
    more = f"<i>       … {count(len(lines) - len(shown), 'more line')}</i>"
    return pre(rows + [more] * (len(lines) > len(shown)))
