"""What all that reads or transforms a jaxpr needs, in each supported release's form."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax._src import core

T = TypeVar("T")
ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)  # one class from jax 0.12

UNNAMED = jax.make_jaxpr(lambda: ())().jaxpr.debug_info.with_unknown_names()
_CALLS = {"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"checkpoint", "remat", "remat2", "eval_jaxpr", "custom_vmap_call"}


def body_of(eqn: Any) -> Any:
    """The closed jaxpr of a plain call, or None."""
    body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr", eqn.params.get("call")))
    if eqn.primitive.name not in _CALLS:
        return None
    return body if hasattr(body, "consts") else ClosedJaxpr(body, ())


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many carried."""
    if "ft_in" in params:  # from jax 0.12
        fixed, carried, _ = map(len, params["ft_in"].unpack())
        return fixed, carried
    return params["num_consts"], params["num_carry"]


def is_floating(aval: Any) -> bool:
    """Complex too. A token has no dtype."""
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def of_some(
    function: Callable[..., T], arrays: Sequence[Any], positions: Collection[int]
) -> Callable[..., T]:
    """As a function of the arrays at those positions, which is what JAX differentiates."""
    return lambda *some: function(
        *(dict(enumerate(arrays)) | dict(zip(positions, some, strict=True))).values()
    )
