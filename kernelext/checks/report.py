"""What the scripts for bug reports have in common."""

import base64
import textwrap

from kernelext.model import CheckRow
from kernelext.targets.table import Target

MOST_EMBEDDED = 2**19  # bytes of arrays in a script


def heading(version: str, target: Target, row: CheckRow, *notes: str) -> str:
    """Comments, as the problem names the user's variables, which may hold any text."""
    how = "on the device" if target.attached else "under kernelext's emulator, not on the device"
    sentences = [f"{version}, {target.title}: {row.message}", f"It was seen {how}.", *notes]
    if wrong := row.mismatch:
        where = f"At {list(wrong.index)} it" if wrong.index else "It"
        sentences.append(f"{where} is {wrong.got}, and eager's is {wrong.expected}.")
    lines = textwrap.wrap(" ".join(" ".join(sentences).split()), 98)
    lines += ["", *row.kernel.text.splitlines()] if row.kernel else []
    return "\n".join(f"# {line.replace(chr(0), '')}".rstrip() for line in lines)


def data(contents: bytes) -> str:
    return f'DATA = """\n{base64.encodebytes(contents).decode()}"""\n'
