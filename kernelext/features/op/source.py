"""This module reads a rule's source, and borrows a docstring, which no operator has of its own."""

import contextlib
import functools
import inspect
import linecache
import re
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

from kernelext.cell import files
from kernelext.model.op import Rule

Filter = Callable[[Any], bool] | None

_MOST_FUNCTIONS = 8
_DEEPEST = 6
_ALIAS = re.compile(r"Alias (?:of|for) :func:`~?([\w.]+)\.(\w+)`")
_LONGEST_ALIAS = 400  # characters: a docstring longer than this says enough itself


def rule(name: str, registered: Any, missing: str, note: str = "", wanted: Filter = None) -> Rule:
    if registered is None:
        return Rule(name, False, note=missing)
    text = source(registered, wanted)
    return Rule(name, True, text, note if text else "It has no Python source.")


def source(registered: Any, wanted: Filter = None) -> str:
    """Return a rule's source: the operator's own functions, then the general ones around them."""
    codes = dict.fromkeys(f.__code__ for f in filter(wanted, functions(registered)))
    excerpts = dict.fromkeys(filter(None, map(_excerpt, codes)))
    return "\n\n".join(list(excerpts)[:_MOST_FUNCTIONS])


def functions(value: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """Yield the functions inside a rule, which is mostly partial applications and closures."""
    if depth > _DEEPEST:
        return
    inner: list[Any] = []
    if isinstance(value, functools.partial):
        given = [*value.args, *value.keywords.values()]
        inner = [*filterfalse(_is_operation, given), value.func, *filter(_is_operation, given)]
    elif isinstance(value, tuple | list):
        inner = list(value)
    elif isinstance(value, types.MethodType):
        inner = [value.__func__]
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        inner = [value.__wrapped__]
    elif isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that was never assigned
                inner.append(cell.cell_contents)
    for each in inner:
        yield from functions(each, depth + 1)
    if isinstance(value, types.FunctionType) and "__wrapped__" not in vars(value):
        yield value


def _is_operation(value: Any) -> bool:
    """Say whether this is a function such as `lax.mul`, which a rule only takes as an argument."""
    if not (callable(value) and str(getattr(value, "__module__", "")).startswith("jax.")):
        return False
    modules = filter(None, map(sys.modules.get, ("jax.lax", "jax.numpy")))
    return any(getattr(value, "__name__", "") in vars(module) for module in modules)


def borrowed_doc(functions: Iterable[tuple[str, Any]]) -> tuple[str, str]:
    """Return the name and docstring of the first documented function, following any alias."""
    for name, function in functions:
        if callable(function) and (doc := inspect.getdoc(function)):
            alias = _ALIAS.search(doc) if len(doc) < _LONGEST_ALIAS else None
            if alias and (target := getattr(sys.modules.get(alias[1]), alias[2], None)):
                return f"{alias[1]}.{alias[2]}", inspect.getdoc(target) or doc
            return name, doc
    return "", ""


def _excerpt(code: types.CodeType) -> str:
    first = code.co_firstlineno
    last = max((end for _, end, _, _ in code.co_positions() if end), default=first)
    lines = linecache.getlines(code.co_filename)[first - 1 : last]
    text = textwrap.dedent("".join(lines)).rstrip()
    return text and f"# {_place(code.co_filename, first)}\n{text}"


def _place(filename: str, line: int) -> str:
    if (number := files.cell_number(filename)) is not None:
        return f"In [{number}], line {line + files.stripped_lines(filename)}"
    path = Path(filename)
    roots = [root for root in sys.path if root and path.is_relative_to(root)]
    return f"{path.relative_to(max(roots, key=len)) if roots else path.name}:{line}"
