"""This module measures a device's peaks under XLA, with a matrix product and a pass over memory."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from kernelext.features.bench.sampling import STREAM_BYTES, fastest, matrix_size
from kernelext.model.bench import Peaks


def main_dtype(arrays: Iterable[Any]) -> str:
    """Return the floating-point type that most of the arrays' elements have."""
    sizes = collections.Counter({"float32": 0})
    for array in arrays:
        if jnp.issubdtype(array.dtype, jnp.floating):
            sizes[str(array.dtype)] += array.size
    return sizes.most_common(1)[0][0]


def of(device: Any, dtype: str) -> Peaks:
    return _measured(device, dtype, jax.config.values["jax_default_matmul_precision"])


@functools.cache
def _measured(device: Any, dtype: str, precision: str | None) -> Peaks:
    n = matrix_size(device.platform == "cpu", jnp.dtype(dtype).itemsize)
    matrix = jnp.ones((n, n), dtype, device=device)
    product = fastest(lambda: jnp.matmul(matrix, matrix), jax.block_until_ready)
    # The array is donated, so that the time isn't that of the system handing out new pages.
    step = jax.jit(lambda array: array + 1, donate_argnums=0)
    stream = jnp.zeros(STREAM_BYTES // 4, "float32", device=device)

    def rewrite() -> Any:
        nonlocal stream
        stream = step(stream)
        return stream

    seconds = fastest(rewrite, jax.block_until_ready)
    return Peaks(2 * n**3 / product, 2 * STREAM_BYTES / seconds, dtype)
