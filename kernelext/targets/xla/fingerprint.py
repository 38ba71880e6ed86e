"""A key that is equal for two jaxprs only if they compute the same.

A cell is traced anew each time, so JAX's own caches, which go by identity, never hit.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Derivative rules are new closures in every trace, and no part of the compiled program.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def fingerprint(jaxpr: Any) -> Hashable:
    return _fingerprint(jaxpr, {})


def _fingerprint(value: Any, known: dict[int, Hashable]) -> Hashable:
    """Equal for two jaxprs only if they compute the same."""
    if type(value) in (tuple, list):
        return tuple(_fingerprint(item, known) for item in value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if id(value) not in known:
            known[id(value)] = _jaxpr(getattr(value, "jaxpr", value), known)
        return known[id(value)]
    typed: Hashable = (type(value).__name__, value)  # 1, 1.0 and True are equal
    return typed


def _jaxpr(jaxpr: Any, known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, contents(atom.val)
        return numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Hashable:
        params = [(k, v) for k, v in eqn.params.items() if k not in _RULES]
        bodies = [v for _, value in params for v in (value if type(value) is tuple else [value])]
        baked = [contents(c) for b in bodies if isinstance(b, core.ClosedJaxpr) for c in b.consts]
        atoms = tuple(map(atom, [*eqn.invars, *eqn.outvars]))
        return eqn.primitive, _fingerprint(params, known), tuple(baked), atoms, repr(eqn.ctx)

    binders = tuple((atom(var), var.aval) for var in [*jaxpr.constvars, *jaxpr.invars])
    return binders, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def contents(array: Any) -> Hashable:
    if isinstance(array, jax.Ref | jax.core.Tracer):  # whoever keeps the key keeps the jaxpr too
        return id(array)
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
