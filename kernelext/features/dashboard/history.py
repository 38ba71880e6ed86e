"""The notebook's latest results, by the cell that made them. The dashboard shows these."""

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
MOST_BYTES = 2**24  # of arrays in one result. Up to this size, a layout has copies of its own.
_ALIKE = 0.6  # the share of two cells' tokens, above which one is taken for an edit of the other

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Entry:
    """One result. Those with the same `cell` are that cell's history."""

    number: int
    magic: str  # or the twin's name
    cell: str | int = field(repr=False)  # the front end's id, else its first entry's number
    execution: int | None = field(repr=False)  # the n of `In [n]`
    code: str = field(repr=False)  # the whole cell, as typed
    summary: str  # the result's repr, which outlives it
    _result: Callable[[], Any] = field(repr=False)

    @property
    def result(self) -> Any:
        """None for one with large arrays, once the notebook itself has let go of it."""
        return self._result()


class History:
    def __init__(self) -> None:
        self.entries: tuple[Entry, ...] = ()  # the oldest first
        self.dropped = 0
        self.watchers: list[Callable[[], None]] = []
        self._numbers = itertools.count(1)

    def record(self, result: R, magic: str) -> R:
        """Outside IPython there is no notebook, and nothing is kept."""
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
        """A terminal, Voila and nbconvert send no cell ids, so the most similar cell stands in."""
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


def recorded(twin: Callable[P, R]) -> Callable[P, R]:
    """For a magic's plain-Python twin."""

    @functools.wraps(twin)
    def recording(*args: P.args, **flags: P.kwargs) -> R:
        __tracebackhide__ = True
        return history.record(twin(*args, **flags), twin.__name__)

    return interrupted_safely(recording)


def _is_large(result: object) -> bool:
    """A layout and a timeline hold arrays. A diff's `nbytes` is only a figure."""
    from kernelext.model.diff import Diff  # which imports NumPy, as loading the extension needn't

    size = None if isinstance(result, Diff) else getattr(result, "nbytes", None)
    return isinstance(size, int) and size > MOST_BYTES


def _likeness(first: str, second: str) -> float:
    # Without the magic's name, which would make any two short cells alike.
    a, b = (re.findall(r"\w+|\S", re.sub(r"%%?\w+", "", code))[:300] for code in (first, second))
    matcher = difflib.SequenceMatcher(None, a, b, autojunk=False)
    return matcher.ratio() if matcher.quick_ratio() > _ALIKE else 0
