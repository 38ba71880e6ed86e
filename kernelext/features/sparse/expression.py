"""This module evaluates the expression of `%sparse EXPR`, and leaves the notebook as it was."""

import ast
import os
import re
from collections.abc import Callable
from pathlib import Path

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import untouched
from kernelext.model.sparse.layout import Layout
from kernelext.support.errors import UsageError

_PATH = re.compile(r"""[^'"]+\.(mtx|mtx\.gz|mtx\.bz2|npz)""", re.IGNORECASE)


def bare_path(code: str, names: set[str]) -> Path | None:
    """Return the path that unquoted text names, unless it could mean a variable instead."""
    is_file = os.path.isfile(code)  # noqa: PTH113 - Path's own raises if the name is too long
    if re.split(r"[.\[(]", code)[0] in names and not (is_file and _PATH.fullmatch(code)):
        return None
    return Path(code) if is_file or _PATH.fullmatch(code) else None


def evaluate(program: Program, read: Callable[..., Layout]) -> Layout:
    """Call `read` with the expression's value, and `copy=True` if that will be restored."""
    __tracebackhide__ = True
    if len(program.body) > 1 or not isinstance(program.body[0], ast.Expr):
        raise UsageError("%sparse takes one expression, such as a variable's name.")
    function = program.for_running()
    if _only_names(program.body[0].value):  # a snapshot would copy the whole array
        return read(function(*program.arguments(function)))
    with untouched(Reach.of(program)) as snapshot:
        snapshot.save_values()
        return read(function(*program.arguments(function)), copy=True)


def _only_names(node: ast.expr) -> bool:
    """Say whether this only looks a value up. Even `m != 0` sorts a SciPy matrix in place."""
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant | ast.Name):
        return False
    if isinstance(node, ast.Subscript | ast.Attribute):
        return _only_names(node.value)
    return isinstance(node, ast.Name | ast.Constant)
