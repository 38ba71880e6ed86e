"""This module reads operators' names from the frameworks' files, so that it imports nothing."""

import functools
import importlib.util
import re
from pathlib import Path

from kernelext.backends.torch import native_functions
from kernelext.cell.framework import is_installed

_SPARSE = "experimental/sparse/__init__.py"
_EXPORTS = ("lax/__init__.py", "lax/linalg.py", "extend/core/primitives.py", _SPARSE)
_DEFINITIONS = ("_src/core.py", "_src/state/primitives.py")


def folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is installed"
    return Path(spec.origin).parent


def primitives() -> set[str]:
    """Return the names of JAX's primitives. An exported `name_p` is listed as `name`."""
    if not is_installed("jax"):
        return set()
    exported = _found(r"\b(\w+)_p as \1_p\b", *_EXPORTS)
    return exported | _found(r"""_p = (?:core\.)?Primitive\(['"](\w+)""", *_DEFINITIONS)


def sparse_primitives() -> set[str]:
    return _found(r"\b(\w+)_p as \1_p\b", _SPARSE)


@functools.cache
def _found(pattern: str, *files: str) -> set[str]:
    texts = ((folder("jax") / file).read_text("utf-8") for file in files)
    return {name for text in texts for name in re.findall(pattern, text)}


def aten() -> dict[str, str]:
    """Return the first schema of each ATen operator, by a name such as "add"."""
    schemas: dict[str, str] = {}
    for name, entry in native_functions.entries().items() if is_installed("torch") else ():
        schemas.setdefault(name.partition(".")[0], entry.partition("\n")[0].partition(": ")[2])
    return schemas
