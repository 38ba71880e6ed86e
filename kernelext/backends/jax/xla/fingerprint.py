"""This module makes a key that is equal for two jaxprs only if they compute the same thing.

A cell is traced anew each time, so JAX's own caches, which go by identity, never hit.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import ClosedJaxpr, Jaxpr
from kernelext.support.garbage import uncollected

# Derivative rules are new closures in every trace, and no part of the compiled program.
DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
CALLBACKS = {"pure_callback", "io_callback", "debug_callback"}
_JAXPRS = (Jaxpr, ClosedJaxpr)


@uncollected()
def fingerprint(jaxpr: Any, callbacks: list[Any]) -> Hashable:
    """Return the key. Host callbacks, often new closures, join `callbacks` and count by index."""
    known: dict[Any, Any] = {"callbacks": callbacks}
    return _jaxpr(getattr(jaxpr, "jaxpr", jaxpr), known)  # its own constants aren't in the key


def _fingerprint(value: Any, known: dict[Any, Any]) -> Hashable:
    if value is None or type(value) is int:  # most parameters are one of these
        return value
    if type(value) in (tuple, list):
        return tuple(_fingerprint(item, known) for item in value)
    if isinstance(value, _JAXPRS):
        if id(value) not in known:
            baked = tuple(map(contents, getattr(value, "consts", ())))
            known[id(value)] = _jaxpr(getattr(value, "jaxpr", value), known), baked
        body: Hashable = known[id(value)]
        return body
    typed: Hashable = (type(value).__name__, value)  # 1, 1.0 and True are equal
    return typed


def _jaxpr(jaxpr: Any, known: dict[Any, Any]) -> Hashable:
    numbers: dict[Any, int] = {}
    literal = hooks.Literal

    def atom(atom: Any) -> Hashable:
        if isinstance(atom, literal):
            return atom.aval, contents(atom.val)
        return numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Hashable:
        given = eqn.params
        if eqn.primitive.name in CALLBACKS:
            if id(callback := given["callback"]) not in known:
                known[id(callback)] = len(known["callbacks"])
                known["callbacks"].append(callback)
            given = {**given, "callback": known[id(callback)]}
        params = [
            (k, _fingerprint(v, known)) for k, v in given.items() if k not in DERIVATIVE_RULES
        ]
        atoms = tuple(map(atom, [*eqn.invars, *eqn.outvars]))
        if id(eqn.ctx) not in known:
            known[id(eqn.ctx)] = repr(eqn.ctx)
        return eqn.primitive, tuple(params), atoms, known[id(eqn.ctx)]

    binders = tuple((atom(var), var.aval) for var in [*jaxpr.constvars, *jaxpr.invars])
    return binders, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def contents(array: Any) -> Hashable:
    if isinstance(array, jax.Ref | jax.core.Tracer):  # whoever keeps the key keeps the jaxpr too
        return id(array)
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
