"""Sparse arrays, read from their buffers alone: the pattern, the storage and what is wrong."""

import os
from typing import Any

from kernelext.features.sparse import readers
from kernelext.features.sparse.bench import measure
from kernelext.model.sparse.layout import Layout
from kernelext.model.sparse.storage import Problem
from kernelext.support.errors import Unavailable


def read(
    array: Any, label: str, formats: bool, text: bool, bench: bool, copy: bool = False
) -> Layout:
    """Of an array or a path. Times are taken now, as a layout doesn't keep the array."""
    if isinstance(array, str | os.PathLike):
        from kernelext.features.sparse.readers.files import read_file

        array, storage = read_file(array)
    else:
        storage = readers.read(array, copy)
    layout = Layout(storage, label, formats or bench, text)
    if bench:
        try:
            layout._measured = measure(array, layout)
        except Unavailable as reason:
            layout._untimed = [Problem("unavailable", f"Nothing was timed. {reason}")]
    return layout
