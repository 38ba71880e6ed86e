"""Finds the writes that nothing reads, by walking each Ref's events backwards."""

import collections

import numpy as np

from kernelext.model.history import NOWHERE
from kernelext.model.refs import Event
from kernelext.timelines.tape import Buffer, Tape

_UNREAD, _READ = -1, -2  # an element's fate, if it isn't the number of the write that replaces it


def flag_unread_writes(tape: Tape) -> None:
    for buffer in tape.buffers:
        if not buffer.history.version:
            continue
        unread = _unread(buffer)
        writes = collections.Counter(e.origin.id for e in buffer.events if e.kind != "read")
        wasted = collections.Counter(event.origin.id for event, _ in unread)
        for event, by in unread:
            what = f"This {'write to' if event.kind == 'write' else 'update of'} `{event.ref}`"
            if by:
                where = f" by line {by.line}" * bool(by.line)
                message = f"{what} is overwritten{where} before anything reads it."
                tape.flag(event, "dead_write", message, "overwritten")
            # State that a loop carries is written once more than it is read, which is no fault.
            elif not (
                wasted[event.origin.id] == 1 < writes[event.origin.id] and _carries(buffer, event)
            ):
                ending = "frozen" if buffer.lane.role == "local" else "an output"
                message = f"{what} is never read, and the Ref isn't {ending}."
                tape.flag(event, "dead_write", message, "unread")


def _carries(buffer: Buffer, event: Event) -> bool:
    """Whether it is the last write of its line."""
    same = (e for e in reversed(buffer.events) if e.origin is event.origin and e.kind != "read")
    return next(same) is event and bool(event.iteration or event.grid)


def _unread(buffer: Buffer) -> list[tuple[Event, Event | None]]:
    """In order, each with a write that replaces it. A transpose's writes aren't the user's."""
    fates = np.full(buffer.memory.size, _READ if buffer.outlives else _UNREAD, np.int32)
    found = []
    for number, event in reversed(list(enumerate(buffer.events))):
        at = event._selection
        if event.kind != "read" and not event.backward:
            fate = at.take(fates)
            fate = fate if at.strided else fate[at.positions != NOWHERE]
            if fate.size and fate.min() != _READ and event.elements.size:
                found.append((event, buffer.events[fate.max()] if fate.min() >= 0 else None))
        if event.kind == "read" or event.swaps:
            at.put(fates, _READ)
        elif event.kind == "write":
            at.put(fates, number)
    return found[::-1]
