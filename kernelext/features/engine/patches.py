"""This module finds the user's code in an installed package, as after `F.gelu = mine`.

An installed package travels by name, so without this the engine would run its own original.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kernelext.features.engine import code

Patch = tuple[Any, str, Any]  # It has a module or a class, an attribute's name, and its value.
_CODE = {types.FunctionType, type, staticmethod, classmethod, property, functools.partial}


def find(package: str) -> Iterator[Patch]:
    """Yield the patches to a package's public modules, and to their classes."""
    is_own = functools.cache(lambda name: code.is_own_module(sys.modules.get(name)))
    for name, module in list(sys.modules.items()):
        is_public = name.partition(".")[0] == package and "._" not in name
        if not (is_public and isinstance(module, types.ModuleType)):
            continue
        classes = (each for each in vars(module).values() if issubclass(type(each), type))
        for owner in (module, *(each for each in classes if each.__module__ == name)):
            for key, value in list(vars(owner).items()):
                if type(value) in _CODE and any(map(is_own, _homes(value))):
                    yield owner, key, value


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield


def _homes(value: Any) -> Iterator[str | None]:
    if type(value) is type:
        return iter([value.__module__])
    if type(value) is not types.FunctionType:
        value = next(getattr(value, n) for n in ("__func__", "fget", "func") if hasattr(value, n))
    return code.homes(value)
