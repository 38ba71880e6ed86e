"""This module evaluates a jaxpr one primitive at a time, like `jax.disable_jit`, or in float64."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelext.analysis import compare
from kernelext.backends.jax import hooks, pallas
from kernelext.backends.jax.jaxprs import bodies_of, body_of, from_equations, scan_arity, variables

Convert = Callable[[Any], Any]

_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_PRINTS = {"debug_print", "debug_callback"}  # the compiled run has printed them
# These aren't widened: they mean something else in another dtype, or hide it in their parameters.
_FIXED = ("bitcast", "callback", "ffi", "nextafter", "reduce_precision", "rng", "random")


class Eager:
    """An Eager holds the reference values for a jaxpr's outputs, by position."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]) -> None:
        self._jaxpr, self._arguments = pallas.interpreted(jaxpr), arguments
        self.values = evaluate(self._jaxpr, arguments)
        self.inexact: str | None = None  # why it can't run in float64
        self._nearby: dict[str, list[list[np.ndarray]]] = {}  # by dtype, a run for each rounding

    def expected(self, key: int) -> compare.Array:
        return to_array(self.values[key])

    def exact(self, key: int) -> np.ndarray | None:
        return self._exact[key] if self._exact else None

    def as_cast(self, key: int) -> np.ndarray | None:
        return self._as_cast[key] if self._as_cast else None

    def nearby(self, key: int) -> list[np.ndarray]:
        if (dtype := self.expected(key).dtype) not in self._nearby:
            converts = (functools.partial(_rounded, each) for each in compare.roundings(dtype))
            self._nearby[dtype] = list(map(self._widened, converts))
        return [values[key] for values in self._nearby[dtype] if values]

    def unset(self, key: int) -> bool:
        return False

    @functools.cached_property
    def _exact(self) -> list[np.ndarray]:
        return self._widened(_widen)

    @functools.cached_property
    def _as_cast(self) -> list[np.ndarray]:
        return self._widened(_widen_after_casts)

    def _widened(self, convert: Convert) -> list[np.ndarray]:
        try:
            with jax.enable_x64(True):
                values = evaluate(self._jaxpr, list(map(convert, self._arguments)), convert)
                return [to_array(value).values for value in values]
        except (TypeError, ValueError, NotImplementedError) as error:
            self.inexact = str(error).partition("\n")[0][:200]
            return []


def to_array(value: Any) -> compare.Array:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4:
        return compare.Array(array.astype(np.float32), array.dtype.name)
    is_custom = array.dtype.kind == "V"  # such as int4, or the float0 of an integer's gradient
    plain = np.zeros(array.shape) if array.dtype == jax.dtypes.float0 else array
    return compare.Array(plain.astype(np.int8) if is_custom else array, array.dtype.name)


def evaluate(jaxpr: Any, arguments: Sequence[Any], wide: Convert | None = None) -> list[Any]:
    """Run a jaxpr on its constants and then its inputs. `wide` makes each value a float64."""
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))
    last_use = {var: eqn for eqn in jaxpr.eqns for var in variables(eqn.invars)}
    kept, literal = set(variables(jaxpr.outvars)), hooks.Literal

    def read(atom: Any) -> Any:
        if not isinstance(atom, literal):
            return env[atom]
        return _widen(jnp.asarray(atom.val, atom.aval.dtype)) if wide else atom.val

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars)), wide), strict=True))
        for var in variables(eqn.invars):
            if last_use[var] is eqn and var not in kept:
                env.pop(var, None)
    return list(map(read, jaxpr.outvars))


def _apply(eqn: Any, values: list[Any], wide: Convert | None) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params

    def call(closed: Any, *arguments: Any) -> list[Any]:
        consts = map(_widen, closed.consts) if wide else closed.consts
        return evaluate(closed.jaxpr, [*consts, *arguments], wide)

    if name in _PRINTS:
        return []
    # The plain cell runs each of jax.numpy's own jitted functions as one compiled program.
    if (body := body_of(eqn)) and (wide or not _is_jaxs_own(eqn)):
        return call(body, *values)
    if name == "cond":
        return call(params["branches"][int(values[0])], *values[1:])
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:  # else it is batched
        tests, steps = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = values[steps:]
        while call(params["cond_jaxpr"], *values[:tests], *carry)[0]:
            carry = call(params["body_jaxpr"], *values[tests:steps], *carry)
        return carry
    if name == "scan" and params["length"]:
        return _scan(eqn, values, call)
    fixed = any(word in name for word in _FIXED) or bodies_of(eqn)
    if wide and fixed:
        values = [_like(value, atom.aval) for value, atom in zip(values, eqn.invars, strict=True)]
    elif wide and not (wide is _widen_after_casts and _is_narrowing(eqn)):
        params = {key: _widen(v) if isinstance(v, np.dtype) else v for key, v in params.items()}
    # Each release has its own way to bind an equation, so evaluate a jaxpr of just this one.
    inputs = [hooks.Var(jax.typeof(value)) for value in values]
    alone = from_equations([eqn.replace(invars=inputs, params=params)], inputs, eqn.outvars)
    results = jax.core.eval_jaxpr(alone, (), *values)
    return list(map(wide, results)) if wide else results


def _is_jaxs_own(eqn: Any) -> bool:
    is_jit = eqn.primitive.name == "jit"
    return is_jit and f" at {_JAX}" in (eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or "")


def _is_narrowing(eqn: Any) -> bool:
    dtype = eqn.params["new_dtype"] if eqn.primitive.name == "convert_element_type" else None
    return dtype is not None and _is_inexact(dtype) and dtype.itemsize < 4


def _scan(eqn: Any, values: list[Any], call: Callable[..., list[Any]]) -> list[Any]:
    params = eqn.params
    fixed, carried = scan_arity(params)
    carry, order, rows = values[fixed : fixed + carried], -1 if params["reverse"] else 1, []
    for step in range(params["length"])[::order]:
        sliced = [each[step] for each in values[fixed + carried :]]
        results = call(params["jaxpr"], *values[:fixed], *carry, *sliced)
        carry = results[:carried]
        rows.append(results[carried:])
    return [*carry, *(jnp.stack(column[::order]) for column in zip(*rows, strict=True))]


def _is_inexact(value: Any) -> bool:
    dtype = value if isinstance(value, np.dtype) else getattr(value, "dtype", bool)
    return not isinstance(value, jax.Ref) and bool(jnp.issubdtype(dtype, jnp.inexact))


def _widen(value: Any) -> Any:
    if not _is_inexact(value):
        return value
    if isinstance(value, np.dtype):
        return np.dtype(np.complex128 if value.kind == "c" else np.float64)
    return jnp.asarray(value).astype(_widen(value.dtype))


def _widen_after_casts(value: Any) -> Any:
    """This converts as `_widen` does, and tells `_apply` to round at each cast first."""
    return _widen(value)


def _like(value: Any, aval: Any) -> Any:
    return value.astype(aval.dtype) if _is_inexact(value) else value


def _rounded(rounding: Callable[[np.ndarray], np.ndarray], value: Any) -> Any:
    return jnp.asarray(rounding(np.asarray(_widen(value)))) if _is_inexact(value) else value
