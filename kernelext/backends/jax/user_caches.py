"""Keeps a staging out of the caches that hold the user's own traces."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from unittest import mock

from jax._src import config, pjit, util
from jax._src.interpreters import partial_eval

# A setting that is in each cache's key, and does nothing below 1. With a new one, as from
# `jax.make_user_context`, all that the user has jitted would compile again.
_cache_key, _values = config.pgle_profiling_runs, itertools.count(-1, -1)
# The first has no bound, and in the second our entries would push out the user's.
_TRACES = ((partial_eval, "trace_to_jaxpr"), (pjit, "_infer_params_cached"))
# Such a cache has no `__wrapped__`.
_FUNCTIONS = [
    next(f for f in gc.get_referents(getattr(module, name)) if name in getattr(f, "__name__", ""))
    for module, name in _TRACES
]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A jitted helper that reads a global would cache our tracer for the user's next call.

    So the block has a cache key of its own, and what it traces is gone after it.
    """
    with _cache_key(next(_values)), contextlib.ExitStack() as stack:
        for (module, name), function in zip(_TRACES, _FUNCTIONS, strict=True):
            fresh = util.weakref_lru_cache(function, maxsize=None)
            stack.enter_context(mock.patch.object(module, name, fresh))
        yield
