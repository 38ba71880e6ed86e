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
_SYMMETRIES = {"symmetric": "", "skew-symmetric": " and negated", "hermitian": " and conjugated"}
_NUMBERS = {"pattern": 0, "complex": 2}  # how many numbers a value has, if not one


def read_file(name: str | os.PathLike[str]) -> tuple[Any, Storage]:
    """Return a file's matrix, which nothing has validated yet, and its storage."""
    path = Path(name).expanduser().absolute()
    if not path.name.lower().endswith((".mtx", ".mtx.gz", ".mtx.bz2", ".npz")):
        kinds = "a .mtx, .mtx.gz, .mtx.bz2 or .npz file"
        raise UsageError(f"Expected an array, or {kinds}, not {name!s:.200}.")
    if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises if the name is too long
        where = "" if Path(name).expanduser().is_absolute() else f" in {Path.cwd()}"
        raise UsageError(f"There is no file {name}{where}.")
    progress.step(f"Reading {path.name}")
    # SciPy's parser can crash its process on a malformed file.
    matrix, note = helper.call(f"{__name__}:load", path)
    if isinstance(matrix, np.ndarray):
        storage = Host().dense("Matrix Market array", matrix)
    else:
        storage = read_scipy(matrix, Host())
        storage.ordered = path.suffix.lower() == ".npz"  # Matrix Market's entries come in any order
    storage.note = note
    return matrix, storage


def load(path: Path) -> tuple[Any, str]:
    """Return a file's matrix, and a note on how that differs from what the file says."""
    try:
        if path.suffix.lower() == ".npz":
            return scipy.sparse.load_npz(path), ""
        opener: Any = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)
        with (
            opener(path, "rt", encoding="utf-8-sig", errors="replace") as text,
            tempfile.NamedTemporaryFile(suffix=".mtx") as tidy,
        ):
            tidy.writelines(part.encode() for part in _tidied(text))
            tidy.flush()
            # Pass the name: given a stream, SciPy's reader aborts after an error closes it.
            matrix = scipy.io.mmread(tidy.name, spmatrix=False)
            return matrix, _note(matrix, *scipy.io.mminfo(tidy.name)[2:])
    except Exception as error:  # of a dozen kinds, from the parser, gzip and zip
        reason = " ".join(str(error).replace(str(path), path.name).split())
        if "pickled" in reason:  # NumPy's guess at any file that it doesn't know
            reason = "It isn't a file that scipy.sparse.save_npz wrote."
        raise UsageError(f"Can't read {path.name}: {reason:.300}") from None


def _note(matrix: Any, listed: int, storage: str, field: str, symmetry: str) -> str:
    notes, has_indices = [], storage == "coordinate"
    if has_indices:
        notes.append("Indices here start at 0, and those in the file start at 1.")
    if symmetry in _SYMMETRIES:
        added = (
            f" That adds {matrix.nnz - listed:,} to the {listed:,} listed." if has_indices else ""
        )
        mirrored = f"its entries off the diagonal are mirrored{_SYMMETRIES[symmetry]}"
        notes.append(f"The file is {symmetry}, so {mirrored}.{added}")
    if field == "pattern":
        notes.append("The file has no values, so each entry that it lists is 1.")
    return " ".join(notes)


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
                value = {"pattern": "", "complex": "1.5 -2"}.get(field, "1.5")
                example = "3 2 " * (storage == "coordinate") + (
                    "7" if "integer" in field else value
                )
                expected = f"One of this {field} matrix looks like {example.strip()!r}."
                raise ValueError(f"Line {last + at + 1}: {line} isn't an entry. {expected}")
        last += len(lines)
        yield block.replace("+", "")
    yield "\n"
