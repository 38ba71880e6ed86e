"""This module holds copies of the Refs while a cell runs, and records accesses, within limits."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from kernelext.cell.sources import Sources
from kernelext.features.refs import values
from kernelext.model import Finding, Origin, Place
from kernelext.model.refs import Event, Lane, Turn
from kernelext.model.source import innermost_line
from kernelext.model.versions import History, Selection
from kernelext.support import progress

MOST_EVENTS = 200_000
MOST_BYTES = 2_000_000_000  # of copies, written values and index arrays

_OUTLIVES = {"notebook", "state", "output"}


class Stop(Exception):
    """The rest of the cell can't be followed. The message says why."""

    places: tuple[Place, ...] = ()


class TooLong(Stop):
    """A loop or a grid hasn't ended in the time that it was given."""


@dataclass(eq=False)
class Site:
    """A Site is an equation, as reached by one path of calls."""

    eqn: Any
    places: tuple[Place, ...] = ()
    backward: bool = False
    is_used: bool = False  # whether anything takes its result
    dropped: frozenset[int] = frozenset()  # the results that nothing takes, if others are taken
    literals: frozenset[int] = frozenset()  # the ids of the operands that are written in the code
    plans: dict[int, Any] = field(default_factory=dict)  # how to run each of its bodies, by id
    lanes: dict[int, Lane] = field(default_factory=dict)  # a lane for each Ref that it makes


@dataclass(eq=False)
class Buffer:
    """A Buffer is the copy of one Ref."""

    lane: Lane
    dtype: Any  # JAX's dtype, which for random keys isn't that of `memory`
    history: History
    memory: np.ndarray
    positions: np.ndarray  # 0, 1, 2, ..., of which slices are views
    unset: np.ndarray | None  # what nothing has written yet, if it began empty
    outlives: bool  # whether its last contents are of use
    events: list[Event] = field(default_factory=list)
    implicit: set[Event] = field(default_factory=set)  # writes that no line of the user's makes


@dataclass(frozen=True, slots=True)
class View:
    """A View stands for a Ref while the cell runs. It is all of a buffer, or a block or row."""

    buffer: Buffer
    positions: np.ndarray
    index: str = ""


class Tape:
    strict = False  # whether an index out of range stays there, where JAX would wrap or move it

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.lanes: dict[str, Lane] = {}
        self.buffers: list[Buffer] = []
        self.events: list[Event] = []
        self.turn = Turn()
        self.makers: dict[int, Any] = {}  # the first `new_ref` equation of each traceback
        self._bytes, self._most_bytes = 0, min(MOST_BYTES, psutil.virtual_memory().available // 2)
        self._origins: dict[tuple[Place, ...], Origin] = {}
        self._ranges: dict[int, np.ndarray] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._flagged: dict[tuple[str, int | None, str, str], tuple[str, list[Event]]] = {}
        self._notes: dict[Finding, None] = {}

    def create(
        self,
        site: Site,
        slot: int,
        name: str,
        role: str,
        aval: Any,
        initial: Any = None,
        padding: tuple[tuple[int, int], ...] = (),
    ) -> View:
        """Make the site's Ref number `slot`. Without `initial` it is uninitialised."""
        shape = tuple(aval.shape)
        history = History(shape, padding or ((0, 0),) * len(shape))
        size, blank = math.prod(history.padded), values.blank(aval.dtype)
        self._spend(size * (2 * blank.itemsize + 4 * (size not in self._ranges)) + 1000)
        if slot not in site.lanes:
            self._names[name] += 1
            name += f"#{self._names[name]}" * (self._names[name] > 1)
            site.lanes[slot] = self.lanes[name] = Lane(name, shape, str(aval.dtype), role)
        if size not in self._ranges:
            self._ranges[size] = np.arange(size, dtype=np.int32)
        memory, unset = np.full(size + 1, blank), None
        if initial is None:
            history.unpadded(unset := np.zeros(size + 1, bool))[...] = True
        else:
            history.unpadded(memory)[...] = values.stored(initial)
        history.keep(memory)
        lane, positions = site.lanes[slot], self._ranges[size]
        lane._lives.append(history)
        buffer = Buffer(lane, aval.dtype, history, memory, positions, unset, role in _OUTLIVES)
        self.buffers.append(buffer)
        return View(buffer, positions.reshape(history.padded))

    def add(self, site: Site, buffer: Buffer, kind: str, at: Selection, index: str) -> Event:
        """Record an access. Call this after the access has been made."""
        if len(self.events) >= MOST_EVENTS:
            raise Stop(f"it holds at most {MOST_EVENTS:,} events. Run fewer iterations.")
        self._spend(0 if at.strided else at.positions.nbytes)
        if (origin := self._origins.get(site.places)) is None:
            origin = self._origins[site.places] = self.sources.origin(site.places)
        name, history = buffer.lane.name, buffer.history
        swaps = kind != "read" and site.is_used
        event = Event(
            name, kind, index, origin, self.turn, site.backward, swaps, history, history.version, at
        )
        if kind != "read":
            self._bytes += history.add(at, buffer.memory)
        self.events.append(event)
        buffer.events.append(event)
        if not len(self.events) % 4096:
            progress.step(f"Running the cell on copies: {len(self.events):,} events")
        return event

    def turns(self, indices: Iterable[int]) -> Iterator[int]:
        """Yield a loop's indices, and keep `turn` at the present iteration."""
        outer = self.turn
        for index in indices:
            progress.stop_if_cancelled()
            self.turn = Turn((*outer.iteration, index), outer.grid, outer.blocks)
            yield index
        self.turn = outer

    def enter(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Begin a Pallas kernel's grid step. Only a watch for faults has a use for this."""

    def check(self, site: Site, found: Any, kind: str, new: Any = None) -> None:
        """See an access before it is made. Only a watch for faults has a use for this."""

    def stray_block(self, site: Site, view: View, index: tuple[int, ...]) -> None:
        message = (
            f"The index map puts a block of `{view.buffer.lane.name}` outside the array. It is "
            "moved back in here, as under `interpret=True`; a device may not do that. "
            "Check the index map against the grid. It counts blocks, except on a `pl.Element` axis."
        )
        self.note(site, "out_of_range", message)

    def unwritten(self, site: Site, buffer: Buffer, count: int) -> None:
        message = (
            f"No grid step writes {count:,} of `{buffer.lane.name}`'s "
            f"{math.prod(buffer.lane.shape):,} elements. On a device they can hold anything. "
            "Check that the grid and the index map cover the whole output."
        )
        self.note(site, "uninitialized", message)

    def flag(self, event: Event, kind: str, message: str, cause: str = "") -> None:
        """Mark a problem. The first event of a line, Ref and cause gives the message; all count."""
        event.problems += (kind,)
        key = (kind, event.line, event.ref, cause)
        self._flagged.setdefault(key, (message, []))[1].append(event)

    def note(self, site: Site, kind: str, message: str) -> None:
        self._notes[Finding(kind, innermost_line([Origin(0, site.places)]), message)] = None

    def findings(self) -> Iterator[Finding]:
        yield from self._notes
        for (kind, line, _, _), (message, events) in self._flagged.items():
            first = str(events[0].turn)
            if len(events) > 1:
                when = f", first in {first}" * bool(first)
                message += f" This happens {len(events):,} times{when}."
            elif first:
                message += f" This happens in {first}."
            yield Finding(kind, line, message)

    def _spend(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._most_bytes:
            raise Stop(
                "the Refs' copies and the values written would pass "
                f"{self._most_bytes / 1e9:.2g} GB. Give the cell smaller arrays."
            )
