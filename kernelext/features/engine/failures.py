"""This module carries an exception from an engine to the notebook, with its traceback."""

import builtins
import contextlib
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelext.cell import tracebacks
from kernelext.features.engine.packing import Packer
from kernelext.features.engine.parcels import Parcel, Unpacker
from kernelext.features.run_on import NOT_UNDONE
from kernelext.support.errors import Unavailable, UsageError

_MOST_CAUSES = 8


@dataclass(frozen=True)
class Failure:
    """A Failure is an exception, and what can be said of it if it can't be rebuilt."""

    parcel: Parcel | None
    name: str
    builtin: str  # the nearest of its classes that Python itself has
    text: str
    frames: tuple[tuple[str, int, str, int], ...]  # the file, line, function and its first line
    sources: dict[str, str]
    earlier: "Failure | None"
    is_caused: bool  # whether `earlier` is its cause, and not just its context


def failure_of(error: BaseException, packer: Callable[[], Packer], depth: int = 0) -> Failure:
    entries = list(tracebacks.entries(error))
    codes = [entry.tb_frame.f_code for entry in entries]
    theirs = (at for at, code in enumerate(codes) if code.co_name == "<module>")
    frames = tuple(
        (code.co_filename, entry.tb_lineno, code.co_name, code.co_firstlineno)
        for code, entry in list(zip(codes, entries, strict=True))[next(theirs, 0) :]
        if entry.tb_lineno and not isinstance(error, UsageError)
    )
    parcel = None
    with contextlib.suppress(UsageError):  # the notebook then makes one of the same name
        (packing := packer()).add("the exception", error)
        parcel = packing.parcel()
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return Failure(
        parcel,
        type(error).__name__,
        next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"),
        str(error),
        frames,
        {file: "".join(linecache.getlines(file)) for file, *_ in frames},
        failure_of(earlier, packer, depth + 1) if earlier and depth < _MOST_CAUSES else None,
        error.__cause__ is not None,
    )


def for_a_terminal(advice: str) -> str:
    """`%pip` would install in the notebook what the engine lacks."""
    return advice.replace("%pip install", "pip install")


def parcels(failure: Failure | None) -> Iterator[Parcel]:
    while failure:
        yield from filter(None, [failure.parcel])
        failure = failure.earlier


def raised(failure: Failure, unpacker: Callable[[Parcel], Unpacker], host: str) -> BaseException:
    """Return the exception to raise in the notebook. It says which machine it is from."""
    error = _rebuilt(failure, unpacker, host)
    if isinstance(error, Unavailable):  # these speak of what "this machine" has
        error.args = (f"On {host}: {for_a_terminal(str(error))}",)
    elif not isinstance(error, UsageError):
        error.__notes__ = [note for note in getattr(error, "__notes__", ()) if note != NOT_UNDONE]
        error.add_note(f"This was raised on {host}. Nothing was changed in the notebook.")
    return error


def _rebuilt(failure: Failure, unpacker: Callable[[Parcel], Unpacker], host: str) -> BaseException:
    error: Any = None
    with contextlib.suppress(UsageError):  # its class may be from a package that isn't here
        error = failure.parcel and unpacker(failure.parcel).values("here")[0]
    if error is None:
        base = getattr(builtins, failure.builtin)
        kind: Any = type(failure.name, (base,), {"__str__": lambda self: failure.text})
        error = BaseException.__new__(kind) if base is BaseException else base.__new__(kind)
    shown = {file: _shown_as(file, text, host) for file, text in failure.sources.items()}
    entries = [
        tracebacks.at_line(_frame_in(shown[file]), line, name, first)
        for file, line, name, first in failure.frames
    ]
    tracebacks.link(error, entries)
    earlier = failure.earlier and _rebuilt(failure.earlier, unpacker, host)
    error.__context__ = earlier
    if failure.is_caused:
        error.__cause__ = earlier
    return error


def _shown_as(file: str, text: str, host: str) -> str:
    """Return a name under which this process shows the engine's text of a file."""
    if "".join(linecache.getlines(file)) == text:
        return file
    name = f"{host}:{file}"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    return name


def _frame_in(file: str) -> Any:
    return eval(compile("current()", file, "eval"), {"current": sys._getframe, "__name__": ""})
