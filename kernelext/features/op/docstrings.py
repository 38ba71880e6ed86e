"""Operators have no docstrings of their own, so this module borrows a function's for a page."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

_ALIAS = re.compile(r"Alias (?:of|for) :func:`~?([\w.]+)\.(\w+)`")
_LONGEST_ALIAS = 400  # characters: a docstring longer than this says enough itself


def first(functions: Iterable[tuple[str, Any]]) -> tuple[str, str]:
    """Return the name and docstring of the first documented function, following any alias."""
    for name, function in functions:
        if callable(function) and (doc := inspect.getdoc(function)):
            alias = _ALIAS.search(doc) if len(doc) < _LONGEST_ALIAS else None
            if alias and (target := getattr(sys.modules.get(alias[1]), alias[2], None)):
                return f"{alias[1]}.{alias[2]}", inspect.getdoc(target) or doc
            return name, doc
    return "", ""
