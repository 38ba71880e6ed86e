"""The timeline widget: sends each event's lane and line, and its values on demand."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kernelext.model import Place
from kernelext.model.refs import Refs
from kernelext.model.wire import Json
from kernelext.views.answering import STATIC, Answering
from kernelext.views.highlight import source_spans
from kernelext.views.refs import words
from kernelext.views.refs.frames import frame

# The first events' values go with the widget, so that they show while the kernel is busy.
_MOST_SENT = 64
_MOST_SENT_ELEMENTS = 4_000_000  # of their Refs together


class TimelineView(Answering):
    _esm = STATIC / "refs.js"
    _css = STATIC / "refs.css"

    def __init__(self, refs: Refs, twin: str = "") -> None:
        self._result = refs
        super().__init__(opening(refs), twin)

    def compute(self, want: Sequence[Any], extras: Json) -> Any:
        return frame(self._result, want[0], want[1:])


def opening(refs: Refs) -> Json:
    colours, events = words.line_colours(refs), refs.events
    lanes = {name: at for at, name in enumerate(refs.lanes)}
    turns: dict[tuple[Any, ...], int] = {}
    frames, spent = [], 0
    for number, event in enumerate(events[:_MOST_SENT]):
        frames.append(frame(refs, number))
        if (spent := spent + math.prod(refs.lanes[event.ref].shape)) > _MOST_SENT_ELEMENTS:
            break
    return {
        "heading": words.heading(refs),
        "sources": [
            {
                **asdict(source),
                "spans": source_spans(text for _, text in source.lines),
                "colours": [colours.get(Place(index, number)) for number, _ in source.lines],
            }
            for index, source in enumerate(refs.sources)
        ],
        "origins": [origin.places for origin in refs.origins],
        "findings": list(map(asdict, refs.findings)),
        "lanes": [
            {"name": name, "shape": x.shape, "type": words.lane_type(x), "role": words.lane_role(x)}
            for name, x in refs.lanes.items()
        ],
        "lane": [lanes[event.ref] for event in events],
        "kind": "".join(event.kind[0] for event in events),
        "origin": [event.origin.id for event in events],
        "turn": [
            turns.setdefault((e.grid or (), e.iteration, e.backward), len(turns)) for e in events
        ],
        "turns": list(turns),
        "problems": {at: event.problems for at, event in enumerate(events) if event.problems},
        "frames": frames,
    }
