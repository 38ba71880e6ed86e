"""This module makes the traceback of an error in a cell look like the plain cell's."""

import os
import re
import types
from collections.abc import Iterator
from pathlib import Path

from kernelext.cell.syntax import FUNCTION_NAME

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_BETWEEN = re.compile(r"torch/(fx/interpreter|_dynamo/eval_frame|_compile|_ops)\.py$")
# Dynamo gives the rest of a function, after a graph break, a name of this form.
_WHOLE_CELL = re.compile(rf"(\w+_resume_in_)?{FUNCTION_NAME}(_at_\d+)?")


def entries(error: BaseException) -> Iterator[types.TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def link(error: BaseException, kept: list[types.TracebackType]) -> None:
    following = None
    for entry in reversed(kept):
        following = types.TracebackType(following, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = following


def trim(error: BaseException, filename: str) -> None:
    """Start the traceback at the cell in this file, and leave out what a plain cell's lacks."""
    every = list(entries(error))
    files = [entry.tb_frame.f_code.co_filename for entry in every]
    if filename not in files:
        return
    # What kernelext itself has raised may be a fault of ours, and then those frames are wanted.
    is_ours = files[-1].startswith(_PACKAGE) and not isinstance(error, KeyboardInterrupt)
    kept: list[types.TracebackType] = []
    for entry, file in list(zip(every, files, strict=True))[files.index(filename) :]:
        if file == filename and _WHOLE_CELL.fullmatch(entry.tb_frame.f_code.co_name):
            # IPython quotes a function from its `def`, which the cell's function hasn't got.
            kept = [at_line(entry.tb_frame, entry.tb_lineno, "<module>", 1)]
        elif is_ours or not (file.startswith(_PACKAGE) or _BETWEEN.search(file)):
            kept.append(entry)
    link(error, kept)
    caught = error.__context__ and error.__context__.__traceback__
    if caught and caught.tb_frame.f_code.co_filename.startswith(_PACKAGE) and not is_ours:
        error.__suppress_context__ = True  # it is from an attempt of ours, such as on fake tensors


def at_line(frame: types.FrameType, line: int, name: str, first_line: int) -> types.TracebackType:
    """Return an entry like the frame's, at this line and with its variables, for `%debug`.

    It has a real frame: with a made-up instruction offset, IPython's highlighter would hang.
    """
    first_line = min(first_line, line)
    code = compile("\n" * (line - first_line) + "1 / 0", frame.f_code.co_filename, "exec")
    try:
        code = code.replace(co_name=name, co_qualname=name, co_firstlineno=first_line)
        exec(code, frame.f_globals, dict(frame.f_locals))
    except ZeroDivisionError as error:
        return list(entries(error))[-1]
    raise AssertionError("dividing by zero raises")
