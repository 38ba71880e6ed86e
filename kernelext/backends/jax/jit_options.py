"""This module collects the `compiler_options` of the `jax.jit` functions that a cell calls."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelext.backends.jax import hooks


class Given(NamedTuple):
    options: dict[str, Any]
    source_info: Any  # of the call, as an equation has it


@contextlib.contextmanager
def collecting(given: list[Given]) -> Iterator[None]:
    """Take the options off each call in the running trace, as JAX allows none on a nested jit."""
    if not hooks.JIT_OPTIONS:
        yield
        return
    ours, rules, jit = hooks.find_top_trace(()), hooks.custom_staging_rules, hooks.jit_p
    original = rules[jit]

    def staged(trace: Any, source_info: Any, *arguments: Any, **params: Any) -> Any:
        if trace is ours and params["compiler_options_kvs"]:
            given.append(Given(dict(params["compiler_options_kvs"]), source_info))
            params["compiler_options_kvs"] = ()
        if trace is ours and any(params["donated_invars"]):  # an inlined call loses its donations
            inline: Any = params["inline"]
            params["inline"] = type(inline)["AUTO"] if isinstance(inline, enum.Enum) else False
        return original(trace, source_info, *arguments, **params)

    try:
        rules[jit] = staged
        yield
    finally:
        rules[jit] = original


def merged(given: Sequence[Given]) -> dict[str, Any]:
    """Return the options for the whole cell. Where two calls differ, the first one's hold."""
    return {name: value for each in reversed(given) for name, value in each.options.items()}
