"""This module finds a magic's code in the cell as typed, so that line numbers are the editor's."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class CellText:
    typed: str  # the whole cell, magic lines included
    code: str
    first_line: int  # where `code` starts in `typed`


def split_lines(text: str) -> list[str]:
    # Unlike str.splitlines, Python's parser doesn't end a line at a form feed or U+2028.
    return re.split(r"\r\n|\r|\n", text.rstrip())


def leading_blanks(text: str) -> int:
    return next((n for n, line in enumerate(split_lines(text)) if line.strip()), 0)


def of_cell_magic(typed: str, magic_line: str, body: str) -> CellText:
    """Locate a cell magic's body, which ends the typed cell whatever magics stand above it."""
    lines, wanted = split_lines(typed), split_lines(body)
    above = len(lines) - len(wanted)
    if above < 1 or [line.strip() for line in lines[above:]] != [line.strip() for line in wanted]:
        # The magic came from `run_cell_magic`, so number the lines as if it had been typed.
        return CellText(f"{magic_line}\n{body}", body, 2)
    return CellText(typed, body, above + 1)


def of_line_magic(typed: str, name: str, line: str, code: str, near: int) -> CellText:
    """Locate a line magic. `near`, the caller's line, tells identical ones in a cell apart."""
    start = re.compile(rf"(?:(?:^|=)\s*%?|\s%){name}\s+(.*?)\s*\\?$")
    found = [
        number
        for number, text in enumerate(split_lines(typed), 1)
        if (match := start.search(text))
        and (line.startswith(match[1]) if text.endswith("\\") else line.strip() == match[1])
    ]
    if not found:  # the magic is in a function from another cell
        return CellText(f"%{name} {line}", code, 1)
    near += leading_blanks(typed)
    return CellText(typed, code, next((n for n in found if n >= near), found[-1]))
