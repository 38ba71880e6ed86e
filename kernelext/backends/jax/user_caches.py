"""This module keeps a staged cell out of the caches that hold the user's own traces."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator
from typing import Any

from kernelext.backends.jax import hooks

# The first has no bound, and in the second our entries would push out the user's.
_CACHES = ("trace_to_jaxpr", "_infer_params_cached")
_keys = itertools.count(-1, -1)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Give the block a cache key of its own, and drop what it traces when it ends.

    Otherwise a jitted function that reads a global would cache our tracer for the user's next call.
    """
    names = _CACHES if hooks.TRACE_CACHES else ()
    fresh = {name: hooks.weakref_lru_cache(_uncached(name), maxsize=None) for name in names}
    # This setting is in each cache's key, and does nothing below 1. With a new setting, as from
    # `jax.make_user_context`, all that the user has jitted would compile again.
    with hooks.pgle_profiling_runs(next(_keys)), hooks.TRACE_CACHES.replacing(fresh):
        yield


@functools.cache
def _uncached(name: str) -> Any:
    """Return the function that one of JAX's caches wraps. Such a cache has no `__wrapped__`."""
    held = gc.get_referents(getattr(hooks, name))
    return next(each for each in held if name in getattr(each, "__name__", ""))
