"""This module gives a cell's code a file name, and finds the cell that such a name stands for."""

import ast
import functools
import hashlib
import inspect
import linecache
import re
import sys
import types
from pathlib import Path
from typing import Any

import psutil
from IPython.core.getipython import get_ipython

from kernelext.cell.syntax import code_tree
from kernelext.cell.text import leading_blanks

_MOST_DECORATORS = 6
_first_names: dict[str, str] = {}
_adopted: dict[str, tuple[int | None, int]] = {}  # each file's cell number and stripped lines


def register(code: str) -> str:
    """Return a file name for this code, under which tracebacks and `inspect` find its source."""
    shell: Any = get_ipython()
    if shell is not None and shell.history_manager is not None:
        number = len(shell.history_manager.input_hist_raw) - 1
        # The comment keeps the name apart from that of a plain cell with the same text.
        name = shell.compile.cache(code, number, raw_code=f"{code}# kernelext")
        # IPython in a terminal gives each run a new name, which would make Dynamo compile again.
        return _first_names.setdefault(code, name)
    name = f"<cell-{hashlib.sha1(code.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    return name


def adopt(filename: str, code: str, number: int | None, stripped: int) -> None:
    """Make a cell or a file of a notebook on another machine known here, under its name there."""
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    _adopted[filename] = number, stripped


def cell_number(filename: str) -> int | None:
    if filename in _adopted:
        return _adopted[filename][0]
    shell: Any = get_ipython()
    label = shell and shell.compile.format_code_name(filename)
    return int(re.sub(r"\D", "", label[1])) if label else None


def stripped_lines(filename: str) -> int:
    """Count the blank lines that IPython removed from the top of the cell with this file name."""
    if filename in _adopted:
        return _adopted[filename][1]
    shell: Any = get_ipython()
    number = cell_number(filename)
    history = shell.history_manager.input_hist_raw if number and shell.history_manager else []
    if number is None or number >= len(history):
        return 0
    kept = leading_blanks("".join(linecache.getlines(filename)))
    return max(0, leading_blanks(history[number]) - kept)


def misplaced_lines(filename: str) -> set[int]:
    """Return the line numbers of a module's functions that don't match the file on disk.

    The file may have been edited, and `%autoreload` numbers a function that it patches from 1.
    """
    if cell_number(filename) is not None:
        return set()
    spans = _function_spans("".join(linecache.getlines(filename)))
    misplaced: set[int] = set()
    for code in _functions_of(filename):
        lines = {line for *_, line in code.co_lines() if line}
        if not any(lines <= set(each) for each in spans.get(code.co_name, ())):
            misplaced |= lines
    return misplaced


def has_changed(filename: str) -> bool:
    """Say whether an installed file holds other code than the functions that were imported."""
    if Path(filename).stat().st_ctime < psutil.Process().create_time():
        return False
    try:
        module = compile("".join(linecache.getlines(filename)), filename, "exec", dont_inherit=True)
    except SyntaxError:
        return True
    return not set(_functions_of(filename)) <= set(code_tree(module))


@functools.lru_cache(maxsize=16)
def _function_spans(source: str) -> dict[str, list[range]]:
    spans: dict[str, list[range]] = {}
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return spans
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            spans.setdefault(getattr(node, "name", "<lambda>"), []).append(span(node))
    return spans


def span(node: ast.stmt | ast.expr) -> range:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
    return range(first, (node.end_lineno or first) + 1)


def _functions_of(filename: str) -> list[types.CodeType]:
    modules = [m for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    found = [v for m in modules if vars(m).get("__file__") == filename for v in vars(m).values()]
    found += [v for kind in found if issubclass(type(kind), type) for v in vars(kind).values()]
    wrapped = found
    for _ in range(_MOST_DECORATORS):
        wrapped = [inspect.getattr_static(v, "__wrapped__", None) for v in wrapped if callable(v)]
        found = found + wrapped
    codes = (f.__code__ for f in found if type(f) is types.FunctionType)
    # At a graph break, Dynamo adds a function to the module for the rest of the code.
    own = (code for code in codes if not code.co_name.startswith("torch_dynamo_resume_in_"))
    return [code for code in own if code.co_filename == filename]
