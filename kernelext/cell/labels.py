"""This module writes the path to a value as the user would, such as `model.layers[0].weight`."""

import itertools
from collections.abc import Callable
from typing import Any

from kernelext.cell.kinds import ATOMS

Step = Callable[[str, Any], str]  # from an owner's label and a key to the item's label

_BACKING = ("data", "_dict", "_mapping")  # where a UserDict or a Flax mapping keeps its items
_LONGEST = 400
_numbers = itertools.count(1)


def item(label: str, key: Any) -> str:
    return f"{label}[{key!r}]" if type(key) in ATOMS or type(key) is tuple else f"{label}[...]"


def attribute(label: str, key: Any) -> str:
    return f"{label}[{key}]" if str(key).isdigit() else f"{label}.{key}"


def mapping_attribute(label: str, key: Any) -> str:
    return label if key in _BACKING else attribute(label, key)


def member(label: str, key: Any) -> str:
    return f"a member of {label}"


def same(label: str, key: Any) -> str:
    return label


def bounded(label: str) -> str:
    """Cut the middle out of a very long label, or a chain's labels would take quadratic memory."""
    return label if len(label) <= _LONGEST else f"{label[:60]}…{next(_numbers)}…{label[-60:]}"
