"""This module describes the user's code, and the places that operations and findings point to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

CELL = 0  # the index of the traced cell among a trace's sources


@dataclass(frozen=True)
class Source:
    """A Source is the traced cell, or the definitions that it uses from another cell or file."""

    label: str  # "" for the traced cell, else "In [3]" or "model.py"
    lines: tuple[tuple[int, str], ...]  # the editor's line number, and the text


class Place(NamedTuple):
    source: int
    line: int


@dataclass(frozen=True)
class Origin:
    """An Origin is one operation of the first stage. What is compiled from it points back to it."""

    id: int
    places: tuple[Place, ...]  # the user's frames, outermost first


class FromSource:
    """This base class gives the cell's lines of anything that has `origins`."""

    @property
    def lines(self: Any) -> tuple[int, ...]:
        return cell_lines(self.origins)


def cell_lines(origins: Iterable[Origin]) -> tuple[int, ...]:
    return tuple(sorted({p.line for o in origins for p in o.places if p.source == CELL}))


def innermost_line(origins: Iterable[Origin]) -> int | None:
    """Return the innermost line of the cell in the first of these origins that has one."""
    places = (place for origin in origins for place in reversed(origin.places))
    return next((place.line for place in places if place.source == CELL), None)


@dataclass(frozen=True)
class Finding:
    """A Finding is something that the user should know, at a line of the cell if it has one."""

    kind: str
    line: int | None
    message: str
