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


def blank(dtype: Any) -> np.ndarray:
    """Return what uninitialised memory holds, as under Pallas's `interpret=True`."""
    if is_key(dtype):
        return stored(jnp.zeros((), dtype))
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan).astype(dtype)
    return np.full((), jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else 0, dtype)


def is_semaphore(aval: Any) -> bool:
    return "sem" in str(aval.dtype)
