"""This module reads and builds jaxprs, and hides how the supported releases of JAX differ."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from kernelext.backends.jax import hooks

T = TypeVar("T")
_EMPTY = jax.make_jaxpr(lambda: ())()
ClosedJaxpr: Any = type(_EMPTY)
Jaxpr: Any = type(_EMPTY.jaxpr)  # the same class, from jax 0.12
_UNNAMED = _EMPTY.jaxpr.debug_info.with_unknown_names()

PALLAS = {"pallas_call", "core_map", "mpmd_map"}
_CALLS = {"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"checkpoint", "remat", "remat2", "eval_jaxpr", "custom_vmap_call"}


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Return the operands that are variables, and so leave out the literals."""
    kind = hooks.Var  # looked up once, for speed
    return [atom for atom in atoms if isinstance(atom, kind)]


def used_variables(jaxpr: Any) -> set[Any]:
    """Return the variables that an equation reads or that the jaxpr outputs."""
    return set(variables(itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))))


def bodies_of(eqn: Any) -> list[Any]:
    """Return every jaxpr that is nested directly in an equation."""
    return list(hooks.jaxprs_in_params(eqn.params))


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the jaxpr's equations, and then those of its bodies. A shared body is visited once."""
    pending, seen, bodies_in = [jaxpr], set[int](), hooks.jaxprs_in_params
    while pending:
        for eqn in pending.pop().eqns:
            bodies = [body for body in bodies_in(eqn.params) if id(body) not in seen]
            seen.update(map(id, bodies))
            pending += bodies
            yield eqn


def from_equations(eqns: list[Any], inputs: list[Any], outputs: list[Any]) -> Any:
    return Jaxpr((), inputs, outputs, eqns, debug_info=_UNNAMED)


def body_of(eqn: Any) -> Any:
    """Return the closed jaxpr that a plain call runs, or None for any other equation."""
    if eqn.primitive.name not in _CALLS:
        return None
    body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr", eqn.params.get("call")))
    return body if hasattr(body, "consts") else ClosedJaxpr(body, ())


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are fixed, and how many are carried."""
    if "ft_in" in params:  # from jax 0.12
        fixed, carried, _ = map(len, params["ft_in"].unpack())
        return fixed, carried
    return params["num_consts"], params["num_carry"]


def is_floating(aval: Any) -> bool:
    """Say whether a type is floating-point or complex. A token has no dtype, and is neither."""
    return hasattr(aval, "dtype") and _is_inexact(aval.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def of_some(
    function: Callable[..., T], arrays: Sequence[Any], positions: Collection[int]
) -> Callable[..., T]:
    """Fix all the arrays but those at `positions`, so that JAX differentiates for just those."""
    return lambda *some: function(
        *(dict(enumerate(arrays)) | dict(zip(positions, some, strict=True))).values()
    )
