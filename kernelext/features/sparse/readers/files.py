"""This module reads Matrix Market and .npz files with SciPy."""

import bz2
import gzip
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from kernelext.features.sparse.readers.scipy import read_scipy
from kernelext.model.sparse.host import Host
from kernelext.model.sparse.storage import Storage
from kernelext.support import progress
from kernelext.support.errors import UsageError
from kernelext.worker import helper

_EXAMPLE = "%%MatrixMarket matrix coordinate real general"
_COMMENT = re.compile(r"%.*")
_WHOLE = r"[+-]?+[0-9]++"
_REAL = r"[+-]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:e[+-]?+[0-9]++)?+|nan|inf(?:inity)?+)"
_FORTRAN = re.compile(r"(?<=[0-9.])(?:[dD]|(?=[+-][0-9]{3}\b))")  # 1.5D3, and 1.5+100
_SYMMETRIES = ("symmetric", "skew-symmetric", "hermitian")
_NUMBERS = {"pattern": 0, "complex": 2}  # how many numbers a value has, if not one


def read_file(name: str | os.PathLike[str]) -> tuple[Any, Storage]:
    """Return a file's matrix, which nothing has validated yet, and its storage."""
    path = Path(name).expanduser().absolute()
    if not path.name.lower().endswith((".mtx", ".mtx.gz", ".mtx.bz2", ".npz")):
        kinds = "a .mtx, .mtx.gz, .mtx.bz2 or .npz file"
        raise UsageError(f"Expected an array, or {kinds}, not {name!s:.200}.")
    if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises if the name is too long
        raise UsageError(f"There is no file {name}.")
    progress.step(f"Reading {path.name}")
    # SciPy's parser can crash its process on a malformed file.
    matrix = helper.call(f"{__name__}:load", path)
    if isinstance(matrix, np.ndarray):
        return matrix, Host().dense("Matrix Market array", matrix)
    storage = read_scipy(matrix, Host())
    storage.ordered = path.suffix.lower() == ".npz"  # Matrix Market's entries come in any order
    return matrix, storage


def load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npz":
            return scipy.sparse.load_npz(path)
        opener: Any = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)
        with (
            opener(path, "rt", encoding="utf-8-sig", errors="replace") as text,
            tempfile.NamedTemporaryFile(suffix=".mtx") as tidy,
        ):
            tidy.writelines(part.encode() for part in _tidied(text))
            tidy.flush()
            # Pass the name: given a stream, SciPy's reader aborts after an error closes it.
            return scipy.io.mmread(tidy.name, spmatrix=False)
    except Exception as error:  # of a dozen kinds, from the parser, gzip and zip
        reason = " ".join(str(error).replace(str(path), path.name).split())
        if "pickled" in reason:  # NumPy's guess at any file that it doesn't know
            reason = "It isn't a file that scipy.sparse.save_npz wrote."
        raise UsageError(f"Can't read {path.name}: {reason:.300}") from None


def _tidied(text: IO[str]) -> Iterator[str]:
    """Check and rewrite the file line for line, since SciPy would read `1,5` or `1D3` as 1."""
    number, banner = next(((n, line) for n, line in enumerate(text, 1) if line.strip()), (1, ""))
    words = banner.lower().split()
    if len(words) != 5 or words[0].lstrip("%") != "matrixmarket":
        raise ValueError(f"Line {number}: expected a banner such as `{_EXAMPLE}`, in UTF-8.")
    yield " ".join(["%%MatrixMarket", *words[1:]]) + "\n" * number
    _, shape, storage, field, symmetry = words
    uncommented = ((n, _COMMENT.sub("", line)) for n, line in enumerate(text, number + 1))
    last, size = next(((n, line) for n, line in uncommented if line.strip()), (number + 1, ""))
    if symmetry in _SYMMETRIES and len(set(size.split()[:2])) > 1:
        raise ValueError(f"Line {last}: a {symmetry} matrix must be square.")
    yield "\n" * (last - number - 1) + size
    numbers = [_WHOLE] * (storage == "coordinate") * (1 + (shape == "matrix"))
    numbers += [_WHOLE if "integer" in field else _REAL] * _NUMBERS.get(field, 1)
    entry = r"[ \t]++".join(numbers)
    no_entry = re.compile(rf"^(?![ \t]*+(?:{entry}[ \t]*+)?$)", re.MULTILINE | re.IGNORECASE)
    while lines := text.readlines(2**20):
        block = _COMMENT.sub("", "".join(lines))
        if no_entry.search(block):
            block = _FORTRAN.sub("e", block)
            if wrong := no_entry.search(block):
                at = block.count("\n", 0, wrong.start())
                line = f"{lines[at].strip()!r:.80}"
                raise ValueError(f"Line {last + at + 1}: {line} is no {field} {storage} entry.")
        last += len(lines)
        yield block.replace("+", "")
    yield "\n"
