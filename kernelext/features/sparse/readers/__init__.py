"""These modules turn any library's array into a `Storage`, importing only that library."""

import sys
from typing import Any

import numpy as np

from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage
from kernelext.support.errors import UsageError


def read(value: Any, copy: bool = False) -> Storage:
    """Read an array's buffers. Large ones may be borrowed, so pass `copy` if it will change."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    host = Host(copy)
    if isinstance(value, np.ndarray | np.generic):
        return host.dense("numpy array", np.ma.filled(value, 0))  # a masked element isn't an entry
    if "scipy" in packages and sys.modules["scipy"].sparse.issparse(value):
        from kernelext.features.sparse.readers.scipy import read_scipy

        return read_scipy(value, host)
    if "torch" in packages and isinstance(value, sys.modules["torch"].Tensor):
        from kernelext.backends.torch.sparse_buffers import read_torch

        return read_torch(value)
    if packages & {"jax", "jaxlib"}:
        from kernelext.backends.jax.sparse_buffers import read_jax

        if storage := read_jax(value, host):
            return storage
    expected = "a sparse or dense array, or the path of a .mtx, .mtx.gz, .mtx.bz2 or .npz file"
    raise UsageError(f"Expected {expected}, not {type(value).__name__}.")
