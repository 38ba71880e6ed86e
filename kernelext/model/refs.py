"""This module defines the result of `%%refs`: a cell's reads and writes of Refs, in order."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelext.model.result import Result
from kernelext.model.source import Finding, Origin, Source, innermost_line
from kernelext.model.versions import History, Selection
from kernelext.support.wording import count

Block = tuple[tuple[int, int], ...]  # start and stop along each axis


@dataclass(frozen=True)
class Lane:
    """A Lane is one Ref's row of the timeline. A Ref that a loop makes anew is still one lane."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str  # "notebook", "local", "state", or a kernel's "input", "output", "scratch", "scalars"
    _lives: list[History] = field(default_factory=list, repr=False, compare=False)

    @property
    def initial(self) -> np.ndarray:
        return self._lives[0].contents(0)

    @property
    def final(self) -> np.ndarray:
        return self._lives[-1].contents(self._lives[-1].version)


@dataclass(frozen=True, slots=True)
class Turn:
    """A Turn is a position in a program's loops and grid. The events of one iteration share it."""

    iteration: tuple[int, ...] = ()
    grid: tuple[int, ...] | None = None
    blocks: dict[str, Block] = field(default_factory=dict)  # of this grid step, by Ref

    def __str__(self) -> str:
        grid = f"grid ({', '.join(map(str, self.grid))})" if self.grid else ""
        loops = f"iteration {', '.join(map(str, self.iteration))}" if self.iteration else ""
        return ", ".join(filter(None, [grid, loops]))


@dataclass(slots=True, eq=False, repr=False)
class Event:
    """An Event is one access to a Ref. Its arrays are rebuilt each time that they are asked for."""

    ref: str
    kind: str  # "read", "write" or "accumulate"
    index: str  # with this iteration's numbers: "[1:3, 2]"
    origin: Origin
    turn: Turn
    backward: bool
    swaps: bool  # it writes, and the values that it replaces are used
    _history: History
    _version: int  # of the Ref before this event
    _selection: Selection
    problems: tuple[str, ...] = ()  # the kinds of the findings that it is part of

    @property
    def line(self) -> int | None:
        return innermost_line([self.origin])

    @property
    def iteration(self) -> tuple[int, ...]:
        """Return the iteration of each enclosing loop, outermost first."""
        return self.turn.iteration

    @property
    def grid(self) -> tuple[int, ...] | None:
        return self.turn.grid

    @property
    def block(self) -> Block | None:
        """Return the part of the whole array that a Pallas kernel's Ref is in this grid step."""
        return self.turn.blocks.get(self.ref)

    @property
    def before(self) -> np.ndarray:
        return self.values(after=False)

    @property
    def after(self) -> np.ndarray:
        return self.values(after=True)

    @property
    def elements(self) -> np.ndarray:
        """Return the flat indices of the elements that it touched, in order and with repeats."""
        return self._history.elements(self._selection)

    @property
    def touched(self) -> np.ndarray:
        """Return a mask, in the Ref's shape, of the elements that it touched."""
        mask = np.zeros(self._history.shape, bool)
        mask.reshape(-1)[self.elements] = True
        return mask

    def values(self, index: Any = ..., *, after: bool) -> np.ndarray:
        """Return `before[index]` or `after[index]`, without copying the rest."""
        return self._history.contents(self._version + (after and self.kind != "read"), index)

    def __repr__(self) -> str:
        where = [f"line {self.line}" * bool(self.line), str(self.turn), "backward" * self.backward]
        return f"Event({', '.join([f'{self.kind} {self.ref}{self.index}', *filter(None, where)])})"


@dataclass(frozen=True, repr=False, eq=False)
class Refs(Result):
    lanes: dict[str, Lane]
    events: tuple[Event, ...]
    findings: tuple[Finding, ...]
    sources: tuple[Source, ...]
    origins: tuple[Origin, ...]
    as_text: bool = False

    @property
    def nbytes(self) -> int:
        """Return the size of the values that this result keeps."""
        lives = (life for lane in self.lanes.values() for life in lane._lives)
        return sum(values.nbytes for life in lives for _, values in (*life._copies, *life._writes))

    def __repr__(self) -> str:
        names = ", ".join([*self.lanes][:8] + ["..."] * (len(self.lanes) > 8)) or "no Refs"
        counts = {"event": len(self.events), "finding": len(self.findings)}
        parts = [count(n, noun) for noun, n in counts.items() if n]
        return f"Refs({names}{': ' * bool(parts)}{', '.join(parts)})"
