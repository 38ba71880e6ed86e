"""SciPy's formats, which also time a NumPy array or a file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import scipy.sparse


class ScipySubject:
    where = "SciPy on the CPU"
    formats: tuple[str, ...] = ("csr", "csc", "coo", "bsr", "dense", "dia", "lil", "dok")
    refusals: tuple[type[Exception], ...] = (ValueError, TypeError, MemoryError)

    def __init__(self, matrix: Any) -> None:
        # Some conversions sort their source in place.
        is_sparse = scipy.sparse.issparse(matrix)
        self.matrix: Any = matrix.copy() if is_sparse else np.asarray(np.ma.filled(matrix, 0))

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def dense(self, values: np.ndarray) -> Any:
        return values.astype(self.matrix.dtype)

    def converter(self, format: str, block: int) -> Callable[[], Any]:
        if format == "dense":
            return lambda: self.matrix.toarray()
        options = {"blocksize": (block, block)} if format == "bsr" else {}
        return lambda: getattr(scipy.sparse, f"{format}_array")(self.matrix, **options)

    def multiply(self, matrix: Any, operand: Any) -> Any:
        return matrix @ operand
