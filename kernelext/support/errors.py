"""kernelext raises these errors itself. A user's own exception is never wrapped in one."""

import difflib
import traceback
from collections.abc import Iterable

from IPython.core.error import UsageError

__all__ = ["Unavailable", "UsageError", "at_line", "first_line", "unknown"]


class Unavailable(UsageError):
    """A stage, target or device can't be had on this machine. The message says why."""

    def _render_traceback_(self) -> list[str]:
        return [f"Unavailable: {self}"]  # IPython shows this in place of our frames


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a wrong flag or name, which suggests the nearest right one."""
    known = list(known)
    if near := difflib.get_close_matches(name, known, n=1, cutoff=0.5 * (len(known) > 1)):
        return UsageError(f"Unknown {what} {name!r}. Did you mean {near[0]!r}?")
    choices = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
    return UsageError(f"Unknown {what} {name!r}. Choose from: {choices or 'none here'}.")


def at_line(line: int | None, message: str) -> UsageError:
    return UsageError(message if line is None else f"Line {line}: {message}")


def first_line(error: BaseException) -> str:
    """Sum up a compiler's exception in one line, since its message may print whole programs."""
    lines = str(error).strip().splitlines()
    frames = traceback.extract_tb(error.__traceback__)
    if not lines and frames:  # Inductor raises a bare NotImplementedError from, say, `acosh`
        return f"{type(error).__name__} in `{frames[-1].name}`"
    # Triton's message starts with a position, and ends with what is wrong there.
    gist = lines[:1] + lines[-1:] * (len(lines) > 1 and lines[0].endswith(":"))
    return " ".join([f"{type(error).__name__}:", *(line.strip()[:300] for line in gist)])
