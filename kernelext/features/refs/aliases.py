"""This module follows a Pallas kernel's input and output that share memory.

Within a grid step each has its own block, so each has a lane. What a step writes to one shows in
the other from the next step on, as a read and a write at the line of the call.
"""

import numpy as np

from kernelext.features.refs.tape import Buffer, Site, Tape, View
from kernelext.model.versions import Selection


class Alias:
    def __init__(self, tape: Tape, site: Site, source: View, output: View) -> None:
        self._tape, self._site = tape, site
        self._input, self._output = source.buffer, output.buffer
        self._stale = np.zeros(self._input.history.shape, bool).reshape(-1)
        self._seen = 0, 0

    def before_step(self, block: View) -> None:
        """Update only this block of the input, so that a plain in-place kernel adds no events."""
        elements = self._input.history.elements(Selection(block.positions, True))
        elements = elements[self._stale[elements]]
        self._stale[elements] = False
        self._copy(self._output, self._input, elements)
        self._seen = len(self._input.events), len(self._output.events)

    def after_step(self) -> None:
        to_input, to_output = map(_written, (self._input, self._output), self._seen)
        self._stale[to_output] = True
        if to_input.size:
            self._copy(self._input, self._output, np.setdiff1d(to_input, to_output))
        self._seen = len(self._input.events), len(self._output.events)

    def _copy(self, source: Buffer, target: Buffer, elements: np.ndarray) -> None:
        if not elements.size:
            return
        here, there = _selection(source, elements), _selection(target, elements)
        there.put(target.memory, here.take(source.memory))
        site = Site(None, self._site.places, self._site.backward)
        self._tape.add(site, source, "read", here, f" for its alias {target.lane.name}")
        event = self._tape.add(site, target, "write", there, f" from its alias {source.lane.name}")
        target.implicit.add(event)


def _written(buffer: Buffer, since: int) -> np.ndarray:
    writes = [event.elements for event in buffer.events[since:] if event.kind != "read"]
    return np.concatenate([np.zeros(0, np.intp), *writes])


def _selection(buffer: Buffer, elements: np.ndarray) -> Selection:
    inside = buffer.positions.reshape(buffer.history.padded)[(*buffer.history.inside, None)]
    return Selection(inside.flat[elements], False)
