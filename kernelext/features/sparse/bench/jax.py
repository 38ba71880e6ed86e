"""This module converts and multiplies JAX's sparse formats, each under `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from kernelext.features.sparse.bench.matrix import Converter, TimedMatrix


class JaxMatrix(TimedMatrix):
    formats = ("bcsr", "bcoo", "dense", "csr", "coo", "csc")
    refusals = (RuntimeError, TypeError, ValueError)

    def __init__(self, matrix: Any, nnz: int, is_padded: bool) -> None:
        self.original, self._nnz, self._is_padded = matrix, nnz, is_padded
        devices = jnp.asarray(jax.tree.leaves(matrix)[0]).devices()
        self._device = min(devices, key=lambda device: device.id)
        self._put = self._device if len(devices) == 1 else None
        name = f"{self._device.platform}:{self._device.id}"
        self.where = f"JAX on {name if self._put else f'{len(devices)} devices'}, under jax.jit"
        self._product = jax.jit(lambda matrix, operand: matrix @ operand)

    def free_bytes(self) -> int:
        if (stats := self._device.memory_stats()) and "bytes_limit" in stats:
            return int(stats["bytes_limit"] - stats["bytes_in_use"])
        return super().free_bytes()

    def dense(self, values: np.ndarray) -> Any:
        return jax.device_put(super().dense(values), self._put)

    def converter(self, format: str, block: int) -> Converter:
        convert = jax.jit(lambda matrix: self._converted(matrix, format))
        return lambda: convert(self.original)

    def multiply(self, matrix: Any, operand: Any) -> Any:
        return self._product(matrix, operand)

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def _converted(self, matrix: Any, format: str) -> Any:
        if format == "dense":
            return matrix.todense()
        bcoo = self._bcoo(matrix)
        # CSR, CSC and COO allow no padding out of range. COO's own is in range, and harmless.
        if self._is_padded and not isinstance(matrix, sparse.COO):
            bcoo = bcoo.sum_duplicates(self._nnz, remove_zeros=False)
        if format == "bcoo":
            return bcoo
        if format == "coo":
            return sparse.COO((bcoo.data, *bcoo.indices.T), shape=bcoo.shape)
        bcsr = sparse.BCSR.from_bcoo(bcoo.T if format == "csc" else bcoo)
        kind = {"bcsr": sparse.BCSR, "csr": sparse.CSR, "csc": sparse.CSC}[format]
        return kind((bcsr.data, bcsr.indices, bcsr.indptr), shape=bcoo.shape)

    def _bcoo(self, matrix: Any) -> Any:
        if isinstance(matrix, sparse.COO):
            indices = jnp.stack([matrix.row, matrix.col], axis=1)
            return sparse.BCOO((matrix.data, indices), shape=matrix.shape)
        if isinstance(matrix, sparse.CSC):
            return self._bcoo(matrix.T).T
        if isinstance(matrix, sparse.CSR | sparse.BCSR):
            buffers = matrix.data, matrix.indices, matrix.indptr
            return sparse.BCSR(buffers, shape=matrix.shape).to_bcoo()
        if isinstance(matrix, sparse.BCOO):
            return matrix
        return sparse.BCOO.fromdense(matrix, nse=self._nnz)
