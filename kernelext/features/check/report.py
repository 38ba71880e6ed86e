"""This module writes the parts that both frameworks' scripts for bug reports share."""

import base64
import math
import textwrap
from collections.abc import Iterable

from kernelext.analysis.compare import TOLERANCES, Tolerance
from kernelext.model import CheckRow
from kernelext.targets.table import Target

MOST_EMBEDDED = 2**19  # bytes of arrays in a script


def heading(version: str, target: Target, row: CheckRow, *notes: str) -> str:
    """Describe the problem in comments, since the user's labels in it may hold any text."""
    how = "on the device" if target.attached else "under kernelext's emulator, not on the device"
    sentences = [f"{version}, {target.title}: {row.message}", f"It was seen {how}.", *notes]
    if wrong := row.mismatch:
        where = f"At {list(wrong.index)} it" if wrong.index else "It"
        sentences.append(f"{where} is {wrong.got}, and eager's is {wrong.expected}.")
    lines = textwrap.wrap(" ".join(" ".join(sentences).split()), 98)
    lines += ["", *row.kernel.text.splitlines()] if row.kernel else []
    return "\n".join(f"# {line.replace(chr(0), '')}".rstrip() for line in lines)


def tolerances(row: CheckRow, dtypes: Iterable[str], given: Tolerance) -> dict[str, float]:
    """Choose a script's tolerances. With no float64 reference, it ignores what is far smaller."""
    known = (TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES)
    rtol, atol = max(known, default=TOLERANCES["float32"])
    error = abs(row.mismatch.got - row.mismatch.expected) if row.mismatch else math.nan
    atol = float(f"{min(error / 100, 0.1):.1g}") if math.isfinite(error) else atol
    return {
        "rtol": rtol if given.rtol is None else given.rtol,
        "atol": atol if given.atol is None else given.atol,
    }


def data(contents: bytes) -> str:
    return f'DATA = """\n{base64.encodebytes(contents).decode()}"""\n'
