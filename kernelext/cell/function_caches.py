"""This module copies a `functools.lru_cache`, so that a cell's stand-ins don't stay in it.

Python doesn't publish a cache's entries, but the garbage collector can see them.
"""

import functools
import gc
from collections.abc import Mapping
from typing import Any

from kernelext.model import Finding
from kernelext.support.users_code import is_users_module

_NOT_KEPT = (
    "`{}` didn't keep the results that it computed in this cell, so its next call computes them "
    "again. With `maxsize=None` it would keep them."
)


def is_users_cache(value: Any) -> bool:
    return type(value) is functools._lru_cache_wrapper and is_users_module(value.__module__)


def copy(cache: Any) -> Any:
    """Return a cache with the same function and entries, and no bound on their number."""
    new = functools.lru_cache(None, cache.cache_parameters()["typed"])(cache.__wrapped__)
    entries(new).update(entries(cache))
    return new


def entries(cache: Any) -> dict[Any, Any]:
    """Return the results by key. For a cache with no bound, this is its own dictionary."""
    held = gc.get_referents(cache)
    function = max(at for at, each in enumerate(held) if each is cache.__wrapped__)
    if cache.cache_parameters()["maxsize"] is None:
        table: dict[Any, Any] = held[function - 1]
        return table
    # After the cache's class come each entry's key, result and class, and then the dictionary.
    return dict(zip(held[1 : function - 1 : 3], held[2 : function - 1 : 3], strict=True))


def update(objects: Mapping[int, tuple[str, Any]], copies: dict[int, Any]) -> list[Finding]:
    """Bring caches up to date with the copies that a cell has used. Both are given by id."""
    findings = []
    for key, used in copies.items():
        (label, cache), now = objects[key], entries(used)
        if entries(cache).keys() - now.keys():
            cache.cache_clear()
        if cache.cache_parameters()["maxsize"] is None:
            entries(cache).update(now)
        elif now.keys() - entries(cache).keys():
            findings.append(Finding("approximate", None, _NOT_KEPT.format(label)))
    return findings
