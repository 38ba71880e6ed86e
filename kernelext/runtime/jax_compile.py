"""Compiles a staged cell once. A cell is traced anew each time, so JAX's own cache can't tell."""

import collections
import time
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kernelext import progress

_MOST_KEPT = 64
# Derivative rules are new closures in every trace, and no part of the compiled program.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_executables: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def compiled(jaxpr: Any, device: Any, arguments: list[Any]) -> tuple[Any, float]:
    """An executable of the constants and then the inputs, and the seconds that it took to make."""
    key = (_fingerprint(jaxpr, {}), device, repr(jax.config.values))
    if key in _executables:
        _executables.move_to_end(key)
        return _executables[key], 0.0

    def cell(*arrays: Any) -> Any:
        count = len(jaxpr.constvars)
        return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

    progress.step("Compiling with XLA")
    start = time.perf_counter()
    placement = jax.sharding.SingleDeviceSharding(device)
    lowered = jax.jit(cell, out_shardings=placement).lower(*arguments)
    _executables[key] = progress.interruptibly(lowered.compile)
    if len(_executables) > _MOST_KEPT:
        _executables.popitem(last=False)
    return _executables[key], time.perf_counter() - start


def _fingerprint(value: Any, known: dict[int, Hashable]) -> Hashable:
    """Equal for two jaxprs only if they compute the same."""
    if type(value) in (tuple, list):
        return tuple(_fingerprint(item, known) for item in value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if id(value) not in known:
            known[id(value)] = _jaxpr(getattr(value, "jaxpr", value), known)
        return known[id(value)]
    return type(value), value


def _jaxpr(jaxpr: Any, known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _contents(atom.val)
        return numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Hashable:
        params = [(k, v) for k, v in eqn.params.items() if k not in _RULES]
        bodies = [v for _, value in params for v in (value if type(value) is tuple else [value])]
        baked = [_contents(c) for b in bodies if isinstance(b, core.ClosedJaxpr) for c in b.consts]
        atoms = tuple(map(atom, [*eqn.invars, *eqn.outvars]))
        return eqn.primitive, _fingerprint(params, known), tuple(baked), atoms, repr(eqn.ctx)

    binders = tuple((atom(var), var.aval) for var in [*jaxpr.constvars, *jaxpr.invars])
    return binders, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def _contents(array: Any) -> Hashable:
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
