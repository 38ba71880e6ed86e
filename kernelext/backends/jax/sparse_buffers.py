"""This module reads JAX's sparse formats, whose padding is a zero with an index out of range."""

from typing import Any

import jax
import numpy as np
from jax.experimental import sparse

from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage
from kernelext.support.errors import UsageError


def read_jax(value: Any, host: Host) -> Storage | None:
    if not isinstance(value, jax.Array | sparse.JAXSparse):
        return None
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise UsageError(f"This holds a {type(leaf).__name__}, which has no entries to show.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise UsageError("This array was deleted or donated, so it has no entries to show.")
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            raise UsageError(f"Expected an array of numbers, not of {leaf.dtype}.")
    if isinstance(value, jax.Array):
        return host.dense("jax array", value)
    name = next(base.__name__ for base in type(value).__mro__ if base.__module__.startswith("jax."))
    about: dict[str, Any] = {"format": name.lower(), "kind": f"jax {name}", "pads": True}
    about["shape"], data = tuple(value.shape), ("data", value.data)
    if name in ("BCOO", "BCSR"):
        flags = {"unsorted": "indices_sorted", "duplicate": "unique_indices"}
        about["claims"] = {kind: flag for kind, flag in flags.items() if getattr(value, flag)}
        about |= {"n_batch": value.n_batch, "n_dense": value.n_dense}
    if name == "BCOO":
        return host.coordinates([("indices", value.indices)], data, **about)
    if name == "COO":
        storage = host.coordinates([("row", value.row), ("col", value.col)], data, **about)
        # This older format pads with zeros at (0, 0), after the entries.
        real = ~storage.is_zero(slice(None)) | np.logical_or(*storage.coordinates)
        storage.used = len(real) - int(real[::-1].argmax()) if real.any() else 0
        storage.ordered = not value._cols_sorted
        return storage
    indices = ("indptr", value.indptr), ("indices", value.indices)
    return host.compressed(*indices, data, by_column=name == "CSC", **about)
