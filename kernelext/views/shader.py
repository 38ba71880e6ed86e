"""This module shows a `Shader` as text and HTML: how to call each kernel, and where it will run."""

from html import escape

from kernelext.model.shader import Definition, Shader
from kernelext.support.wording import count
from kernelext.views.findings import finding_text, findings_html
from kernelext.views.markup import SMALL, selectable

# This sets no colour, so that it suits any theme.
_ROW = "font:13px/20px var(--jp-code-font-family,monospace);padding-left:4ch;text-indent:-4ch"


def shader_text(shader: Shader) -> str:
    rows = [
        f"{each.name}({', '.join(f'{kind} {name}'.strip() for kind, name in _arguments(each))})"
        f"  {_place(each)}".rstrip()
        for each in shader.definitions
    ]
    return "\n".join([heading(shader), *rows, *map(finding_text, shader.findings)])


def shader_html(shader: Shader) -> str:
    rows = "".join(_row(at, each) for at, each in enumerate(shader.definitions))
    return f'<div style="{SMALL}">{heading(shader)}</div>{rows}{findings_html(shader.findings)}'


def _row(at: int, definition: Definition) -> str:
    arguments = ", ".join(
        '<span style="white-space:nowrap">'
        + f'<span style="opacity:0.65">{escape(kind)}</span> ' * bool(kind)
        + f"{escape(name)}</span>"
        for kind, name in _arguments(definition)
    )
    place = f"{SMALL};font-family:var(--jp-ui-font-family,sans-serif);white-space:nowrap"
    return (
        f'<div style="{_ROW}"{selectable(row=at)}>'
        f"<b>{escape(definition.name)}</b>({arguments})&ensp; "
        f'<span style="{place}">{escape(_place(definition))}</span></div>'
    )


def heading(shader: Shader) -> str:
    where = "emulated on the CPU" if shader.emulated else f"on the {shader.target_title}"
    noun = "Metal kernel" if shader.language == "metal" else "Triton function"
    return f"{count(len(shader.definitions), noun)} · {where}"


def _arguments(definition: Definition) -> tuple[tuple[str, str], ...]:
    return (("", "..."),) if definition.arguments is None else definition.arguments


def _place(definition: Definition) -> str:
    lines = definition.lines
    span = (
        f"lines {lines[0]}-{lines[-1]}" if len(lines) > 1 else f"line {lines[0]}" if lines else ""
    )
    return " · ".join(filter(None, [definition.template, span]))
