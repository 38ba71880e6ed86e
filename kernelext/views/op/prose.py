"""This module makes a framework's reStructuredText docstring readable without Sphinx."""

import re
import textwrap

from kernelext.features.op.formulas import spelled_out

Block = tuple[str, str]  # "code" or "prose", and its text. In prose, backticks mark code.

_ROLE = re.compile(r":(?:py:)?\w+:`[~!]?([^`<]+?)(?:\s*<[^>]+>)?`")
_LINK = re.compile(r"`([^`<]+?)(?:\s*<[^>]+>)?`_+")
_DIRECTIVE = re.compile(r"^\s*\.\. (\w[\w-]*)::[ ]*", re.MULTILINE)
_STARTS_AN_ITEM = re.compile(r"\s*(?:[-*] |\d+\. |[*\w]+(?: \(.*\))?:(?: |$))")


def blocks(doc: str) -> list[Block]:
    found: list[Block] = []
    literal = -1  # within a literal block: the indentation of the line that opened it
    for paragraph in re.split(r"\n\s*\n", spelled_out(doc).strip("\n")):
        indent = len(paragraph) - len(paragraph.lstrip(" "))
        literal = literal if indent > literal else -1
        lead, prompt, example = paragraph.partition(">>>")
        if literal >= 0 or (prompt and not lead.strip()):
            _add_code(found, paragraph)
        elif re.match(r"\s*\.\. code(-block)?::", paragraph):
            _add_code(found, re.sub(r"\s*\.\. code(-block)?::.*", "", paragraph))
            literal = indent
        elif not re.match(r"\s*\.\. _", paragraph) and paragraph.strip():
            found.append(("prose", _prose(lead)))
            _add_code(found, lead[len(lead.rstrip(" ")) :] + prompt + example)
            literal = indent if paragraph.rstrip().endswith("::") else -1
    return found


def _add_code(found: list[Block], text: str) -> None:
    if not (text := textwrap.dedent(text).strip("\n").rstrip()):
        return
    if found and found[-1][0] == "code":
        text = f"{found.pop()[1]}\n\n{text}"
    found.append(("code", text))


def _prose(text: str) -> str:
    """Join lines so that the page can wrap them, except where an argument or a list item starts."""
    text = _DIRECTIVE.sub(lambda match: f"{match[1].capitalize()}: ", textwrap.dedent(text))
    lines: list[str] = []
    for line in text.rstrip().split("\n"):
        if not lines or _STARTS_AN_ITEM.match(line) or re.fullmatch(r"[A-Z][\w ]*:", lines[-1]):
            lines.append("  " * line.startswith(" ") + line.strip())
        else:
            lines[-1] += f" {line.strip()}"
    text = _ROLE.sub(r"`\1`", "\n".join(lines)).replace("\\*", "*")
    return re.sub("::$", ":", _LINK.sub(r"\1", text).replace("``", "`"))
