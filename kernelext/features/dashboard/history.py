"""This module keeps the notebook's latest results, by the cell that made them, for `%dashboard`."""

import difflib
import functools
import itertools
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from IPython.core.getipython import get_ipython

from kernelext.support.interrupts import interrupted_safely
from kernelext.support.wording import count

MOST_ENTRIES = 100
MOST_OF_A_CELL = 20  # so that one loop doesn't push out every other cell
MOST_BYTES = 2**24  # a result with more in arrays is held weakly, as a Layout then borrows them
_ALIKE = 0.6  # a cell that shares more than this of another's tokens is taken for an edit of it

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Entry:
    """An Entry is one result. The entries with the same `cell` are that cell's history."""

    number: int
    magic: str  # or the name of its Python function
    cell: str | int = field(repr=False)  # Jupyter's id, or else its first entry's number
    execution: int | None = field(repr=False)  # the n of `In [n]`
    code: str = field(repr=False)  # the whole cell, as typed
    summary: str  # the result's repr, which outlives it
    _result: Callable[[], Any] = field(repr=False)

    @property
    def result(self) -> Any:
        """Return the result, or None if it held large arrays and the notebook has let go of it."""
        return self._result()


class History:
    def __init__(self) -> None:
        self.entries: tuple[Entry, ...] = ()  # the oldest first
        self.dropped = 0
        self.watchers: list[Callable[[], None]] = []
        self._numbers = itertools.count(1)

    def record(self, result: R, magic: str) -> R:
        """Add a result to the history, and return it. Outside IPython, nothing is kept."""
        if (shell := get_ipython()) is None or any(e.result is result for e in self.entries[-1:]):
            return result
        running = shell.displayhook.exec_result  # None in a widget's callback
        number, code = next(self._numbers), running.info.raw_cell if running else ""
        cell = (running and running.info.cell_id) or self._edited_from(code, magic) or number
        execution = running.execution_count if running and running.info.store_history else None
        held = weakref.ref(result) if _is_large(result) else lambda: result
        self._add(Entry(number, magic, cell, execution, code, repr(result), held))
        if not running:
            self._notify()
        elif self.watchers and self._after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", self._after_cell)  # once, even for a loop
        return result

    def tally(self) -> str:
        cells = {entry.cell for entry in self.entries}
        return f"{count(len(self.entries), 'result')} from {count(len(cells), 'cell')}"

    def clear(self) -> None:
        self.entries, self.dropped, self._numbers = (), 0, itertools.count(1)
        self._notify()

    def _add(self, entry: Entry) -> None:
        entries = [*self.entries, entry]
        same = [each for each in entries if each.cell == entry.cell]
        if len(same) > MOST_OF_A_CELL or len(entries) > MOST_ENTRIES:
            entries.remove(same[0] if len(same) > MOST_OF_A_CELL else entries[0])
            self.dropped += 1
        self.entries = tuple(entries)

    def _edited_from(self, code: str, magic: str) -> str | int | None:
        """Find the cell most like this code, as a terminal, Voila and nbconvert send no ids."""
        latest = {each.cell: each for each in self.entries if isinstance(each.cell, int)}.values()
        if same := [each for each in latest if each.code == code]:
            return same[0].cell
        likeness = {e.cell: _likeness(e.code, code) for e in latest if e.magic == magic}
        best = max(reversed(likeness), key=likeness.__getitem__, default=None)
        return best if best is not None and likeness[best] > _ALIKE else None

    def _after_cell(self, _outcome: object) -> None:
        if shell := get_ipython():
            shell.events.unregister("post_run_cell", self._after_cell)
        self._notify()

    def _notify(self) -> None:
        for watcher in list(self.watchers):
            watcher()


history = History()


def recorded(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a magic's Python function so that its results join the history, as the magic's do."""

    @functools.wraps(function)
    def recording(*args: P.args, **flags: P.kwargs) -> R:
        __tracebackhide__ = True
        return history.record(function(*args, **flags), function.__name__)

    return interrupted_safely(recording)


def _is_large(result: object) -> bool:
    """Say whether a result holds large arrays. A Diff's `nbytes` is only a figure about others."""
    from kernelext.model.diff import Diff  # here, so that `%load_ext` doesn't import NumPy

    size = None if isinstance(result, Diff) else getattr(result, "nbytes", None)
    return isinstance(size, int) and size > MOST_BYTES


def _likeness(first: str, second: str) -> float:
    # The magic's name is left out, as it would make any two short cells alike.
    a, b = (re.findall(r"\w+|\S", re.sub(r"%%?\w+", "", code))[:300] for code in (first, second))
    matcher = difflib.SequenceMatcher(None, a, b, autojunk=False)
    return matcher.ratio() if matcher.quick_ratio() > _ALIKE else 0
