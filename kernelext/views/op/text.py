"""This module shows an operator's page and the index as plain text. It computes no stage."""

import textwrap

from kernelext.cell.framework import TITLES
from kernelext.model.op import Index, Op
from kernelext.views.op.prose import blocks

WIDTH = 100


def kind_of(op: Op) -> str:
    noun = "primitive" if op.framework == "jax" else "operator" if op.schema else "lazy IR node"
    return f"{TITLES[op.framework]} {op.version.partition('+')[0]} {noun}"


def summary(op: Op) -> str:
    """Return the docstring's first paragraph, skipping the signature that PyTorch's start with."""
    paragraphs = (text for kind, text in blocks(op.doc) if kind == "prose")
    return next((text for text in paragraphs if " -> " not in text), "")


def op_text(op: Op) -> str:
    lines = [f"{op.name} · {kind_of(op)}", op.schema, textwrap.fill(summary(op), WIDTH)]
    lines += [f"{finding.kind}: {finding.message}" for finding in op.findings]
    if len(op.overloads) > 1:
        lines.append(f"Overloads: {', '.join(name.rpartition('.')[2] for name in op.overloads)}")
    for title, present in (("Rules", True), ("No rule for", False)):
        if names := [name for name, rule in op.rules.items() if rule.present == present]:
            lines.append(f"{title}: {', '.join(names)}")
    if "inductor" not in op.pending and op.inductor:
        lines.append(op.inductor.message)
    sections = {name: stage.text for name, stage in op.stages.computed.items()}
    if "sample" not in op.pending and op.sample:
        sections = {"Your call" if op.own_call else "Sample call": op.sample, **sections}
    lines += [f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in sections.items()]
    if later := [name for name in op.stages if name not in op.stages.computed]:
        lines.append(f"On demand, in .stages: {', '.join(later)}")
    return "\n".join(filter(None, lines))


def groups(index: Index) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, framework, _ in index.entries:
        found.setdefault(TITLES[framework], []).append(name)
    return found


def index_text(index: Index) -> str:
    return "\n\n".join(
        f"{title}, {len(names):,}:\n{textwrap.fill(' '.join(names), WIDTH, break_on_hyphens=False)}"
        for title, names in groups(index).items()
    )
