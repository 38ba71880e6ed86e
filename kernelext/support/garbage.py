"""This module pauses Python's cycle collector, and searches the objects that it knows."""

import contextlib
import gc
import itertools
import operator
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the collector, whose walks over the frameworks' objects can double the time."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


def instances(kind: type) -> list[Any]:
    """Return every object of exactly this class. There are millions of others, hence no loop."""
    every = gc.get_objects()
    return list(
        itertools.compress(every, map(operator.is_, map(type, every), itertools.repeat(kind)))
    )
