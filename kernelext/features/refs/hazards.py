"""This module watches one launch of a Pallas kernel for the faults that a device would hide.

It takes the place of the timeline's tape, and keeps no history.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kernelext.cell.sources import Sources
from kernelext.features.refs import values
from kernelext.features.refs.indexing import Reached
from kernelext.features.refs.tape import Buffer, Site, Stop, Tape, TooLong, View
from kernelext.model.refs import Event
from kernelext.model.versions import NOWHERE, Selection
from kernelext.support import progress

# How a grid runs: all at once, as a TPU's dimension semantics say, or in order.
Device = Literal["gpu", "tpu"] | None
_NOBODY, _SEVERAL = -1, -2
_VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}


class Fault(Stop):
    """A kernel does what is undefined. The message begins with the program that does it."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    deadline: float  # by `time.monotonic`

    def check(self, who: str) -> None:
        if time.monotonic() > self.deadline:
            raise TooLong(
                f"{who} was still running at the limit of {self.seconds:g} s. "
                "If it does end, check a slice of the inputs, or raise --limit."
            )


class Watch(Tape):
    """A Watch checks each access. Undefined memory reads as `values.blank`, unless it is varied.

    A second launch varies it: with a `sign`, the `varied` sites read a large number in its place,
    up to the grid step numbered `last`.
    """

    strict = True

    def __init__(
        self,
        sources: Sources,
        call: Site,
        device: Device,
        budget: Budget,
        judges_races: bool,
        varied: Iterable[Site] = (),
        sign: int = 0,
        last: float = math.inf,
    ) -> None:
        super().__init__(sources)
        self.suspects: dict[Site, dict[int, str]] = {}  # reads of undefined memory, by grid step
        self.overhang: Fault | None = None  # on a GPU, the first write to a block's padding
        self.race = ""  # with no device, the first race that a GPU would have
        self._call, self._device, self._budget = call.eqn, device, budget
        self._unused = call.dropped
        self._dropped: set[Buffer] = set()  # the outputs that nothing takes
        self._scratch: set[Buffer] = set()
        self._judges_races, self._varied, self._sign = judges_races, set(varied), sign
        self._last = last
        self._grid: Sequence[int] = ()
        self._step, self._group, self._began = -1, 0, 0.0
        self._parallel: list[int] = []
        self._users: dict[tuple[Any, str], np.ndarray] = {}  # by memory and kind of access
        self._keys: dict[Buffer, Any] = {}  # an input and its alias have the same key
        self._blocks: dict[Buffer, list[Any]] = {}  # those of a TPU's output, the latest last
        self._left: set[Buffer] = set()  # the outputs to whose blocks a TPU has come back

    def create(self, site: Site, slot: int, name: str, role: str, *rest: Any) -> View:
        spent, view = self._bytes, super().create(site, slot, name, role, *rest)
        buffer = self.buffers.pop()
        buffer.lane._lives.clear()
        if buffer.unset is not None or buffer.history.padded != buffer.history.shape:
            unset = np.ones(buffer.memory.size, bool)  # padding is never set
            buffer.history.unpadded(unset)[...] = buffer.unset is not None
            buffer.unset, unset[NOWHERE] = unset, False
        if self._step >= 0:  # it ends with this step
            self._bytes = spent
            return view
        mapping = self._call.params["grid_mapping"]
        first = mapping.num_index_operands + mapping.num_inputs
        aliases = {first + to: source for source, to in self._call.params["input_output_aliases"]}
        if role == "output" and slot - first in self._unused:
            self._dropped.add(buffer)
        # Older TPU kernels use such an output as scratch, since each core has its own block.
        if role == "scratch" or (self._device == "tpu" and buffer in self._dropped):
            self._scratch.add(buffer)
        is_written = role != "input" or slot in aliases.values()
        if role != "scalars" and is_written:
            self._keys[buffer] = aliases.get(slot, slot), buffer.memory.size
        return view

    def add(self, site: Site, buffer: Buffer, kind: str, at: Selection, index: str) -> Event:
        origin, history = self.sources.shared_origin("", site.places), buffer.history
        event = Event(
            buffer.lane.name, kind, index, origin, self.turn, False, False, history, 0, at
        )
        if buffer in self._keys and self._call.params["input_output_aliases"]:
            buffer.events.append(event)  # an Alias reads these
        return event

    def flag(self, event: Event, kind: str, message: str, cause: str = "") -> None:
        """Ignore the timeline's findings, since `check` has judged the access."""

    def note(self, site: Site, kind: str, message: str) -> None:
        if kind == "incomplete":
            raise Stop(message)

    def turns(self, indices: Iterable[int]) -> Iterator[int]:
        for index in super().turns(indices):
            self._budget.check(self._who())
            yield index

    def stray_block(self, site: Site, view: View, index: tuple[int, ...]) -> None:
        lane = view.buffer.lane
        raise Fault(
            f"{self._who()} gets block {list(index)} of `{lane.name}` from its index map, which is "
            f"out of bounds: the array's shape is {list(lane.shape)}."
        )

    def enter(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        self._step += 1
        if not self._step:
            self._grid, self._parallel = grid, self._parallel_axes(len(grid))
        elif self._step == 1:  # the first step compiles the kernel
            self._began = time.monotonic()
        self._budget.check(self._who())
        self._foresee()
        step = self.turn.grid or ()
        self._group = 0
        for axis in self._parallel:
            self._group = self._group * grid[axis] + step[axis]
        if self._device == "tpu":
            self._write_back(arguments)

    def check(self, site: Site, found: Reached, kind: str, new: Any = None) -> None:
        buffer, at = found.view.buffer, found.selection
        verb = _VERBS.get(kind, "updates")
        if found.stray:
            block = found.view.positions.shape != buffer.history.shape
            raise Fault(
                f"{self._who()} {verb} `{buffer.lane.name}{found.outside or found.index}`, which "
                f"is out of bounds: {'its block' if block else 'it'} has the shape "
                f"{list(found.view.positions.shape)}."
            )
        if kind != "write" or site.is_used:
            self._read_undefined(site, found, verb)
        if kind != "read" and self._device == "gpu":
            self._check_overhang(site, buffer, at)
        if kind == "write" and not at.strided:
            self._check_repeats(buffer, at, new)
        if buffer in self._keys and math.prod(self._grid[axis] for axis in self._parallel) > 1:
            if buffer in self._scratch:
                if kind != "read":
                    at.put(self._used(buffer, "write"), np.full(at.positions.shape, self._group))
            elif self._judges_races and not self.race:
                self._check_races(site, found, kind, new)

    def unwritten(self, site: Site, buffer: Buffer, count: int) -> None:
        if buffer in self._dropped:
            return
        assert buffer.unset is not None
        first = np.argwhere(buffer.history.unpadded(buffer.unset))[0].tolist()
        message = (
            f"no program writes `{buffer.lane.name}{first}`, so it can hold anything. That is so "
            f"for {count:,} of its {math.prod(buffer.lane.shape):,} elements."
        )
        raise Fault(message + _COMES_BACK * (buffer in self._left))

    def _read_undefined(self, site: Site, found: Reached, verb: str) -> None:
        """Note a read of undefined memory, and put this launch's stand-in for it there."""
        buffer, at = found.view.buffer, found.selection
        if not at.strided and _lacks_other(site.eqn) and (at.positions == NOWHERE).any():
            buffer.memory[NOWHERE] = self._filling(site, buffer)
            access = f"{buffer.lane.name}{found.index.removesuffix(' masked')}"
            cause = f"{self._who()} loads `{access}` with a mask and no `other`."
            self.suspects.setdefault(site, {}).setdefault(self._step, cause)
        if buffer.unset is None:
            return
        undefined = at.take(buffer.unset)
        if buffer in self._scratch and self._device:
            writers = at.take(self._used(buffer, "write"))
            undefined |= (writers >= 0) & (writers != self._group) & (at.positions != NOWHERE)
        if not undefined.any():
            return
        positions = at.positions[undefined]
        buffer.memory[positions] = self._filling(site, buffer)
        if not self._sign and self._step not in self.suspects.setdefault(site, {}):
            # An element of the array itself says more than one of its padding.
            inside = _inside(buffer, positions)
            position = positions[np.argmax(inside)]
            if not inside.any():
                how = f", which is a block's padding: the array's shape is {[*buffer.lane.shape]}."
            elif buffer.unset[position]:
                how = " before anything has written it." + _COMES_BACK * (buffer in self._left)
            else:
                how = ", which a parallel program wrote, and which may be on another core."
            self.suspects[site][self._step] = (
                f"{self._who()} {verb} {_element(buffer, position)}{how}"
            )

    def _filling(self, site: Site, buffer: Buffer) -> np.ndarray:
        return values.blank(
            buffer.dtype, self._sign * (site in self._varied and self._step <= self._last)
        )

    def _check_overhang(self, site: Site, buffer: Buffer, at: Selection) -> None:
        if self.overhang or buffer.history.padded == buffer.history.shape:
            return
        positions = at.positions[at.positions != NOWHERE]
        if (outside := positions[~_inside(buffer, positions)]).size:
            self.overhang = Fault(
                f"{self._who()} writes {_element(buffer, outside[0])}, which is out of bounds: the "
                f"array's shape is {[*buffer.lane.shape]}. Pallas's Triton back end doesn't mask a "
                "block that overhangs, so give the store a mask."
            )
            self.overhang.places = site.places

    def _check_repeats(self, buffer: Buffer, at: Selection, new: np.ndarray) -> None:
        order = np.argsort(at.positions, axis=None, kind="stable")
        positions, written = at.positions.ravel()[order], new.ravel()[order]
        clashes = (positions[1:] == positions[:-1]) & (positions[1:] != NOWHERE)
        clashes &= values.differ(written[1:], written[:-1])
        if clashes.any():
            element = _element(buffer, positions[np.argmax(clashes)])
            raise Fault(f"{self._who()} writes different values to {element} in one store.")

    def _check_races(self, site: Site, found: Reached, kind: str, new: Any) -> None:
        buffer, at = found.view.buffer, found.selection
        reads = kind != "write" or site.is_used
        kind = "write" if kind == "accumulate" else kind
        # Programs may all write the same value, in any order.
        changes: Any = True
        if kind == "write" and not reads:
            changes = values.differ(at.take(buffer.memory).view(new.dtype), new)
            changes |= buffer.unset is not None and at.take(buffer.unset)
        for other in _VERBS:
            users = self._users.get((self._keys[buffer], other))
            if users is None or other == kind != "write":
                continue
            theirs = at.take(users)
            clashes = (theirs != _NOBODY) & (theirs != self._group) & changes
            if kind == "read" and other == "write":  # what it has written itself is safe to read
                clashes &= at.take(self._used(buffer, "latest")) != self._group
            if clashes.any() and (inside := _inside(buffer, at.positions[clashes])).any():
                first = np.argmax(inside)
                element = _element(buffer, at.positions[clashes][first])
                self.race = (
                    f"{self._who()} {_VERBS[kind]} {element}, which "
                    f"{self._named(theirs[clashes][first])} {_VERBS[other]}"
                    f"{' too' * (kind == other)}"
                )
                if self._device:
                    raise Fault(f"{self.race}. {_ADVICE[self._device]}")
                return
        earlier = at.take(users := self._used(buffer, kind))
        alone = (earlier == _NOBODY) | (earlier == self._group)
        at.put(users, np.where(alone, self._group, _SEVERAL))
        if kind == "write":
            at.put(self._used(buffer, "latest"), np.full(earlier.shape, self._group))

    def _used(self, buffer: Buffer, kind: str) -> np.ndarray:
        """Return the group of programs that has used each element in this way."""
        if (key := (self._keys[buffer], kind)) not in self._users:
            self._spend(4 * buffer.memory.size)
            self._users[key] = np.full(buffer.memory.size, _NOBODY, np.int32)
        return self._users[key]

    def _parallel_axes(self, rank: int) -> list[int]:
        if self._device != "tpu":
            return list(range(rank))
        mapped = self._call.params["grid_mapping"].vmapped_dims
        given = getattr(self._call.params["compiler_params"], "dimension_semantics", None) or ()
        own = zip((axis for axis in range(rank) if axis not in mapped), given, strict=False)
        return sorted([*mapped, *(axis for axis, word in own if "parallel" in str(word).lower())])

    def _write_back(self, arguments: Sequence[Any]) -> None:
        """Follow a TPU, which stores an output's block when it moves on, and never loads it."""
        mapping = self._call.params["grid_mapping"]
        first = mapping.num_index_operands + mapping.num_inputs
        for view, spec in zip(arguments[first:], mapping.block_mappings_output, strict=False):
            space = str(spec.block_aval.memory_space).lower()
            if view is None or "any" in space or "hbm" in space:
                continue
            buffer, block = view.buffer, self.turn.blocks[view.buffer.lane.name]
            seen = self._blocks.setdefault(buffer, [set(), None])
            if block != seen[1] and block in seen[0]:
                if buffer.unset is None:
                    buffer.unset = np.zeros(buffer.memory.size, bool)
                buffer.unset[view.positions] = True
                self._left.add(buffer)
            seen[0].add(block)
            seen[1] = block

    def _foresee(self) -> None:
        steps, now = math.prod(self._grid), time.monotonic()
        if self._step < 32 or now - self._began < min(1, self._budget.seconds / 10):
            return
        if not self._step % 256:
            progress.step(f"Emulating a Pallas kernel: {self._step:,} of {steps:,} programs")
        seconds = (now - self._began) / (self._step - 1) * steps
        if self._began + seconds / 2 > self._budget.deadline:  # early steps also compile branches
            raise TooLong(
                f"its {steps:,} programs would take about {float(f'{seconds:.2g}'):,g} s, and the "
                f"limit is {self._budget.seconds:g} s. Check a slice of the inputs, or raise "
                "--limit."
            )

    def _who(self) -> str:
        return _program(self.turn.grid or ())

    def _named(self, group: int) -> str:
        if group == _SEVERAL:
            return "another program"
        sizes = [self._grid[axis] for axis in self._parallel]
        known = dict(zip(self._parallel, np.unravel_index(group, sizes), strict=True))
        return _program([known.get(axis, ":") for axis in range(len(self._grid))])


_COMES_BACK = (
    " A TPU keeps an output's block only over consecutive steps, and the grid returns to it."
)
_ADVICE = {
    "gpu": "On a GPU they run in parallel. Give each its own elements, or use an atomic.",
    "tpu": 'They run in parallel. Mark the axis "arbitrary" in `dimension_semantics`.',
}


def _program(step: Sequence[Any]) -> str:
    return f"program ({', '.join(map(str, step))})" if step else "the only program"


def _lacks_other(eqn: Any) -> bool:
    if eqn.primitive.name != "masked_load":
        return False
    return eqn.params["args_tree"].unflatten(eqn.invars)[-1] is None


def _indices(buffer: Buffer, positions: np.ndarray) -> np.ndarray:
    """Return a row for each position, which is its index in the whole array."""
    history = buffer.history
    if not history.shape:
        return np.zeros((positions.size, 0), int)
    axes = np.unravel_index(np.maximum(positions, 0), history.padded)
    return np.asarray(np.transpose(axes) - [part.start for part in history.inside])


def _inside(buffer: Buffer, positions: np.ndarray) -> np.ndarray:
    indices = _indices(buffer, positions)
    return np.asarray(((indices >= 0) & (indices < buffer.lane.shape)).all(1) & (positions >= 0))


def _element(buffer: Buffer, position: Any) -> str:
    return f"`{buffer.lane.name}{_indices(buffer, np.array([position]))[0].tolist() or '[...]'}`"
