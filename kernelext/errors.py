"""The errors that kernelext raises itself. A user's own exception is never wrapped in one."""

import difflib
from collections.abc import Iterable

from IPython.core.error import UsageError

__all__ = ["Unavailable", "UsageError", "at_line", "unknown"]


class Unavailable(UsageError):
    """A stage, target or device that can't be had here. The message says why.

    It is a `UsageError` so that IPython shows the one line and no traceback.
    """


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a wrong flag or name, with the nearest right one."""
    known = list(known)
    if near := difflib.get_close_matches(name, known, n=1, cutoff=0.5):
        return UsageError(f"Unknown {what} {name!r}. Did you mean {near[0]!r}?")
    choices = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
    return UsageError(f"Unknown {what} {name!r}. Choose from: {choices or 'none here'}.")


def at_line(line: int | None, message: str) -> UsageError:
    return UsageError(message if line is None else f"Line {line}: {message}")
