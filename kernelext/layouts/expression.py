"""Finds the array that `%sparse EXPR` means, and leaves the notebook as it was."""

import ast
import re
from pathlib import Path

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import untouched
from kernelext.errors import UsageError
from kernelext.layouts.readers import read
from kernelext.layouts.storage import Storage

_PATH = re.compile(r"""[^'"]+\.(mtx|mtx\.gz|npz)""", re.IGNORECASE)


def bare_path(code: str, names: set[str]) -> Path | None:
    """A path needs no quotes, unless it reads as an attribute of one of the user's variables."""
    is_attribute = code.partition(".")[0] in names and not Path(code).exists()
    return Path(code) if _PATH.fullmatch(code) and not is_attribute else None


def evaluate(program: Program) -> Storage:
    __tracebackhide__ = True
    if len(program.body) > 1 or not isinstance(program.body[0], ast.Expr):
        raise UsageError("%sparse takes one expression, such as a variable's name.")
    # Only a call can change anything, and a snapshot would copy the whole array.
    calls = any(isinstance(node, ast.Call) for node in ast.walk(program.body[0]))
    function = program.for_running()
    if not (calls or program.names.stored):
        return read(function(*program.arguments(function)))
    with untouched(Reach.of(program)) as snapshot:
        snapshot.save_values()
        return read(function(*program.arguments(function)), copy=True)
