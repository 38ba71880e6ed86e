"""Turns an array of any library into a `Storage`. No library is imported for it."""

import sys
from typing import Any

import numpy as np

from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage
from kernelext.support.errors import UsageError


def read(value: Any, copy: bool = False) -> Storage:
    """`copy` is for an array that is about to change. Else large buffers may be borrowed."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    host = Host(copy)
    if isinstance(value, np.ndarray | np.generic):
        filled = np.ma.filled(value, 0)  # what is masked is no entry
        return host.dense("numpy array", filled)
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
    raise UsageError(
        f"Expected a sparse or dense array, or the path of a .mtx, .mtx.gz or .npz file, "
        f"not {type(value).__name__}."
    )
