"""This module notes the streams that FSDP uses, and works out what each launch has to wait for."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

Note = Callable[[str, Any], None]  # it gets the name of a method of Order, and that one's argument
MAIN = 0


class Streams:
    """FSDP gets this in place of `torch.cuda`. It runs nothing, and tells `note` of each call."""

    def __init__(self, note: Note) -> None:
        self.note, self.numbers = note, itertools.count(MAIN)
        self._current = self.Stream()

    def Stream(self, *args: Any, **kwargs: Any) -> "_Stream":
        return _Stream(self)

    def Event(self, *args: Any, **kwargs: Any) -> "_Event":
        return _Event(self)

    def current_stream(self, device: Any = None) -> "_Stream":
        return self._current

    def current_device(self) -> int:
        return 0

    @contextlib.contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        before = self._current
        self._switch(stream if isinstance(stream, _Stream) else before)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, stream: "_Stream") -> None:
        self._current = stream
        self.note("switch", stream.stream_id)


class _Event:
    def __init__(self, streams: Streams) -> None:
        self._streams, self.number = streams, next(streams.numbers)

    def record(self, stream: Any = None) -> None:
        stream = stream or self._streams.current_stream()
        self._streams.note("record", (self.number, stream.stream_id))

    def synchronize(self) -> None:
        self._streams.current_stream().wait_event(self)


class _Stream:
    device_index = device_type = 0

    def __init__(self, streams: Streams) -> None:
        self._streams, self.stream_id = streams, next(streams.numbers)

    def record_event(self) -> _Event:
        (event := _Event(self._streams)).record(self)
        return event

    def wait_event(self, event: Any) -> None:
        if isinstance(event, _Event):  # any other is from before the cell
            self._streams.note("wait_for", (event.number, self.stream_id))

    def wait_stream(self, other: Any) -> None:
        self.wait_event(other.record_event())


class Order:
    """An Order follows those notes, and names the launches by their places in the run."""

    def __init__(self) -> None:
        self._current = MAIN
        # By stream, and by event: the launches that must end before it can go on.
        self._behind: dict[Hashable, set[int]] = collections.defaultdict(set)
        self._unfinished: dict[Hashable, int] = {}  # the collective that is filling some memory

    def switch(self, stream: int) -> None:
        self._current = stream

    def record(self, event_and_stream: tuple[int, int]) -> None:
        event, stream = event_and_stream
        self._behind[event] = set(self._behind[stream])

    def wait_for(self, event_and_stream: tuple[int, int]) -> None:
        event, stream = event_and_stream
        self._behind[stream] |= self._behind[event]

    def use(self, memory: Iterable[Hashable]) -> None:
        """Note that the next launch needs this memory, which a collective may still be filling."""
        filling = (self._unfinished.pop(each, None) for each in memory if self._unfinished)
        self._behind[self._current].update(each for each in filling if each is not None)

    def launch(
        self, at: int, fills: Iterable[Hashable] | None = None
    ) -> tuple[int, tuple[int, ...]]:
        """Return a launch's stream, and the launches that it comes after.

        A collective that runs in the background has `fills`. Only a use of those waits for it.
        """
        after = tuple(sorted(self._behind[self._current]))
        if fills is None:
            self._behind[self._current] = {at}
        else:
            self._unfinished |= dict.fromkeys(fills, at)
        return self._current, after
