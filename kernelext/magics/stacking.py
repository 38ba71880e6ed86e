"""This module makes our magics work with `%%time` or `%%capture` below them, and a final `;`."""

import functools
import re
import tokenize
from collections.abc import Callable
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.magic_arguments import parse_argstring
from IPython.utils.capture import capture_output

RUNNING = ("run_on", "recompiles", "metal", "triton")  # only these bind the cell's names
_BELOW = re.compile(r"\s*%%(time|capture)(?: ([^\r\n]*))?(?:\r\n|\r|\n)(.*)", re.DOTALL)


def stackable(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def magic(self: Any, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        __tracebackhide__ = True
        if below := _BELOW.fullmatch(cell or ""):
            return _swapped(self.shell, method.__name__, line, *below.groups(""))
        result = method(self, line, *([] if cell is None else [cell]), local_ns=local_ns)
        return None if is_silenced(line if cell is None else cell) else result

    return magic


def _swapped(shell: Any, name: str, line: str, other: str, flags: str, code: str) -> Any:
    """Run the other magic around ours. Inside ours, it would hide the code in a string."""
    __tracebackhide__ = True
    if other == "time" or name in RUNNING:
        return shell.run_cell_magic(other, flags.strip(), f"%%{name} {line}\n{code}")
    # `%%capture` should hide the cell's own output, but not our result.
    shown = parse_argstring(shell.find_cell_magic(other), flags)
    with capture_output(not shown.no_stdout, not shown.no_stderr, not shown.no_display):
        return shell.run_cell_magic(name, line, code)


def is_silenced(code: str) -> bool:
    try:
        return ";" in code and bool(DisplayHook.semicolon_at_end_of_expression(code))
    except (SyntaxError, tokenize.TokenError):  # Metal and shell commands aren't Python's tokens
        return code.rstrip().endswith(";")
