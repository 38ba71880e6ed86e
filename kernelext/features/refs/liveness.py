"""This module finds the writes that nothing reads, by walking each Ref's events backwards."""

from collections.abc import Iterator

import numpy as np

from kernelext.features.refs.tape import Buffer, Tape
from kernelext.model.refs import Event
from kernelext.model.versions import NOWHERE

_UNREAD, _READ = -1, -2  # an element's fate, if it isn't the number of the write that replaces it
_ADVICE = "Remove it, or check both indices."


def flag_unread_writes(tape: Tape) -> None:
    for buffer in tape.buffers:
        for event, by in _wasted(buffer) if buffer.history.version else ():
            what = f"This {'write to' if event.kind == 'write' else 'update of'} `{event.ref}`"
            if by:
                where = f" by line {by.line}" * bool(by.line)
                message = f"{what} is overwritten{where} before anything reads it. {_ADVICE}"
                tape.flag(event, "dead_write", message, "overwritten")
            else:
                ending = "frozen" if buffer.lane.role == "local" else "an output"
                message = f"{what} is never read, and the Ref isn't {ending}. Use it or remove it."
                tape.flag(event, "dead_write", message, "unread")


def _wasted(buffer: Buffer) -> Iterator[tuple[Event, Event | None]]:
    """Yield the unread writes, except a loop's last write of state that it carries."""
    unread = _unread(buffer)
    previous: dict[object, Event] = {}
    for event in buffer.events if unread else ():
        if event.kind == "read":
            continue
        earlier = previous.get(place := (event.origin.id, event.index, event.block))
        previous[place] = event
        if event in unread:
            by = unread[event]
            is_carried = earlier is not None and earlier not in unread
            if not is_carried or (by and by.origin is event.origin):
                yield event, by


def _unread(buffer: Buffer) -> dict[Event, Event | None]:
    """Map each unread write, outside the backward pass, to the one that replaces it, if any."""
    fates = np.full(buffer.memory.size, _READ if buffer.outlives else _UNREAD, np.int32)
    found = {}
    for number, event in reversed(list(enumerate(buffer.events))):
        at = event._selection
        if event.kind != "read" and not event.backward and event not in buffer.implicit:
            fate = at.take(fates)
            fate = fate if at.strided else fate[at.positions != NOWHERE]
            if fate.size and fate.min() != _READ and event.elements.size:
                found[event] = buffer.events[fate.max()] if fate.min() >= 0 else None
        if event.kind == "read" or event.swaps:
            at.put(fates, _READ)
        elif event.kind == "write":
            at.put(fates, number)
    return found
