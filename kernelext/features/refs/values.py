"""This module moves values between JAX and NumPy, where a random key is a record of its words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def stored(value: Any) -> np.ndarray:
    if not is_key(value.dtype):
        return np.asarray(value)
    words = np.ascontiguousarray(jax.random.key_data(value))
    return words.view([("key", words.dtype, words.shape[-1:])])[..., 0]


def loaded(array: np.ndarray, dtype: Any) -> Any:
    return jax.random.wrap_key_data(array["key"], dtype=dtype) if is_key(dtype) else array


def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return where two arrays differ. One NaN equals another."""
    return np.asarray((a != b) & ((a == a) | (b == b)))


def blank(dtype: Any, sign: int = 0) -> np.ndarray:
    """Return what uninitialised memory holds, as under Pallas's `interpret=True`.

    With a `sign` of 1 or -1, return one of two other things that it could hold.
    """
    if is_key(dtype):
        return stored(jnp.zeros((), dtype))
    if sign and jnp.issubdtype(dtype, jnp.inexact):
        return np.array(sign * min(float(jnp.finfo(dtype).max), 3e4)).astype(dtype)
    if sign:
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        return np.full((), (jnp.iinfo(dtype).max if is_integer else 1) * (sign > 0), dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan).astype(dtype)
    return np.full((), jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else 0, dtype)


def is_semaphore(aval: Any) -> bool:
    return "sem" in str(aval.dtype)
