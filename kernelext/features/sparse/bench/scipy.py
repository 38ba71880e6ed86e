"""This module converts and multiplies SciPy's formats. It also serves NumPy arrays and files."""

from typing import Any

import numpy as np
import scipy.sparse

from kernelext.features.sparse.bench.matrix import Converter, TimedMatrix


class ScipyMatrix(TimedMatrix):
    where = "SciPy on the CPU"
    formats = ("csr", "csc", "coo", "bsr", "dense", "dia", "lil", "dok")
    refusals = (ValueError, TypeError, MemoryError)

    def __init__(self, matrix: Any) -> None:
        # Some conversions sort their source in place.
        is_sparse = scipy.sparse.issparse(matrix)
        self.original = matrix.copy() if is_sparse else np.asarray(np.ma.filled(matrix, 0))

    def converter(self, format: str, block: int) -> Converter:
        if format == "dense":
            return lambda: self.original.toarray()
        options = {"blocksize": (block, block)} if format == "bsr" else {}
        return lambda: getattr(scipy.sparse, f"{format}_array")(self.original, **options)
