"""This module has the timeline of `%%refs`. It sends every event, and their values on request."""

import math
from collections.abc import Sequence
from typing import Any

from kernelext.model.refs import Refs
from kernelext.support.wording import short_type
from kernelext.views.code import line_colours, sources_payload
from kernelext.views.messages import Reply
from kernelext.views.refs.frames import frame
from kernelext.views.refs.messages import Frame, Lane, Timeline, Turn
from kernelext.views.refs.static import heading
from kernelext.views.widget import Answering, check_index

# The first events' values go with the widget, so that they show while a cell is running.
_MOST_SENT = 64
_MOST_AHEAD = 24  # events sent ahead of the user's steps, since keys repeat faster than replies
_MOST_ELEMENTS = 30_000_000  # one message's frames stop once they have cost this many elements
_ROLES = {"notebook": "from the notebook", "local": "", "state": "", "scalars": "prefetched"}


class TimelineView(Answering):
    bundle = "refs"

    def __init__(self, refs: Refs, mark: str = "") -> None:
        self._result = refs
        super().__init__(opening(refs), mark)

    def check(self, selection: dict[str, Any]) -> None:
        check_index(selection, "event", len(self._result.events))

    def compute(self, want: Sequence[Any], reply: Reply) -> Frame | list[Frame]:
        """Answer `["frame", event, *corner]`, or `["ahead", event, direction]` for several."""
        what, number, *rest = want
        if what == "frame":
            return frame(self._result, number, rest)
        end = len(self._result.events) if rest[0] > 0 else -1
        return _frames(self._result, range(number, end, rest[0])[:_MOST_AHEAD])


def opening(refs: Refs) -> Timeline:
    events = refs.events
    lanes = {name: at for at, name in enumerate(refs.lanes)}
    turns: dict[Turn, int] = {}
    turn = [turns.setdefault((e.grid or (), e.iteration, e.backward), len(turns)) for e in events]
    return Timeline(
        heading=heading(refs),
        sources=sources_payload(refs.sources, line_colours(refs.origins)),
        origins=[origin.places for origin in refs.origins],
        findings=refs.findings,
        lanes=[
            Lane(
                name,
                lane.shape,
                short_type(lane.dtype, lane.shape),
                _ROLES.get(lane.role, lane.role),
            )
            for name, lane in refs.lanes.items()
        ],
        lane=[lanes[event.ref] for event in events],
        kind="".join(event.kind[0] for event in events),
        origin=[event.origin.id for event in events],
        turn=turn,
        turns=list(turns),
        problems={at: event.problems for at, event in enumerate(events) if event.problems},
        frames=_frames(refs, range(len(events))[:_MOST_SENT]),
    )


def _frames(refs: Refs, numbers: range) -> list[Frame]:
    frames, spent = [], 0
    for number in numbers:
        frames.append(frame(refs, number))
        event = refs.events[number]
        # An element that the event touched costs about ten times as much as one that is copied.
        spent += math.prod(refs.lanes[event.ref].shape) + 10 * event._selection.positions.size
        if spent > _MOST_ELEMENTS:
            break
    return frames
