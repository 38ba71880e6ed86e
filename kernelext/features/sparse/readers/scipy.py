"""This module reads SciPy's formats by attribute, as their methods trust or sort the buffers."""

import itertools
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from kernelext.model.sparse.direct import Diagonals
from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage


def read_scipy(matrix: Any, host: Host) -> Storage:
    name, shape = matrix.format, tuple(map(int, matrix.shape))
    about = {"format": name, "kind": f"scipy {type(matrix).__name__}", "shape": shape}
    if name in ("lil", "dok"):
        return (_lists if name == "lil" else _dictionary)(matrix, host, about)
    data = ("data", matrix.data)
    if name == "dia":
        sizes = matrix.data.shape
        offsets = host.buffer(("offsets", matrix.offsets), sizes[:1], sizes[1])
        about |= {"slot_shape": sizes, "ordered": False}
        return Diagonals(indices=(offsets,), data=host.buffer(data), **about)
    about["claims"] = _claims(vars(matrix))
    if name == "coo":
        axes = ("row", "col") if len(shape) == 2 else (f"coords[{i}]" for i in range(len(shape)))
        return host.coordinates(list(zip(axes, matrix.coords, strict=True)), data, **about)
    about |= {"block": matrix.data.shape[1:]} if name == "bsr" else {"by_column": name == "csc"}
    return host.compressed(("indptr", matrix.indptr), ("indices", matrix.indices), data, **about)


def _claims(attributes: dict[str, Any]) -> dict[str, str]:
    flags = {name.lstrip("_") for name, on in attributes.items() if on is True or on is np.True_}
    claims = dict.fromkeys(("duplicate", "unsorted"), "has_canonical_format")
    claims = claims if "has_canonical_format" in flags else {}
    return claims | ({"unsorted": "has_sorted_indices"} if "has_sorted_indices" in flags else {})


def _lists(matrix: Any, host: Host, about: dict[str, Any]) -> Storage:
    ends = np.cumsum([0, *map(len, matrix.rows)])
    columns = np.fromiter(itertools.chain.from_iterable(matrix.rows), np.int64)
    values = np.fromiter(itertools.chain.from_iterable(matrix.data), matrix.dtype)
    storage = host.compressed(("rows", ends), ("rows", columns), ("data", values), **about)
    storage.pointers = None
    storage.indices = (replace(storage.indices[0], nbytes=_python_bytes(matrix.rows)),)
    storage.data = replace(storage.data, nbytes=_python_bytes(matrix.data))
    return storage


def _dictionary(matrix: Any, host: Host, about: dict[str, Any]) -> Storage:
    keys = np.array(list(matrix.keys()), np.int64).reshape(-1, len(about["shape"]))
    values = np.fromiter(matrix.values(), matrix.dtype)
    storage = host.coordinates([("keys", keys)], ("values", values), ordered=False, **about)
    table = sys.getsizeof(dict(matrix.items()))
    storage.indices = (replace(storage.indices[0], nbytes=table + _python_bytes(matrix.keys())),)
    storage.data = replace(storage.data, nbytes=_python_bytes(matrix.values()))
    return storage


def _python_bytes(objects: Any) -> int:
    """Add up the sizes of the Python objects that make LIL and DOK so large."""
    return sum(
        sys.getsizeof(each) + (_python_bytes(each) if isinstance(each, list | tuple) else 0)
        for each in objects
    )
