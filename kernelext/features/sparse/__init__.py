"""`%sparse` reads an array's pattern, its storage and its faults from its buffers alone."""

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
    """Return the Layout of an array or a path. Any timing is done now, as the array isn't kept."""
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
            layout._problems.append(Problem("unavailable", f"Nothing was timed. {reason}"))
    return layout
