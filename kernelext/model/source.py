"""This module describes the user's code, and the places that operations and findings point to."""

import itertools
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

CELL = 0  # the index of the traced cell among a trace's sources
CELL_NAME = "cell"  # its name in a Frame

Frame = tuple[str, int]  # a file or a cell, and a line


@dataclass(frozen=True)
class Source:
    """A Source is the traced cell, or the definitions that it uses from another cell or file."""

    label: str  # "" for the traced cell, else "In [3]" or "model.py"
    lines: tuple[tuple[int, str], ...]  # the editor's line number, and the text
    package: str = ""  # the installed package that it is part of, unless it is the user's own


class Place(NamedTuple):
    source: int
    line: int


class Module(NamedTuple):
    """A Module is a layer of a model. In JAX code that has none, it is a function or a scope."""

    path: str  # such as "model.layers[3].mlp"
    kind: str  # its class, if it has one and that is known


@dataclass(frozen=True)
class Origin:
    """An Origin is one operation of the first stage. What is compiled from it points back to it."""

    id: int
    places: tuple[Place, ...]  # the frames that are shown, outermost first
    op: str = field(default="", compare=False, repr=False)
    # These also have the frames in a library of layers, which `places` leaves out.
    frames: tuple[Frame, ...] = field(default=(), compare=False, repr=False)
    modules: tuple[Module, ...] = field(default=(), compare=False, repr=False)  # outermost first
    where: Frame | None = field(default=None, compare=False, repr=False)  # the last of `places`

    @property
    def module(self) -> str:
        return self.modules[-1].path if self.modules else ""

    @cached_property
    def site(self) -> Hashable:
        """Return a key that the same line of the same module has in each of a model's layers."""
        return self.places, re.sub(r"\[\d+\]|_\d+(?=\.)| #\d+", "", self.module)


class FromSource:
    """This base class gives the lines and modules of anything that has `origins`."""

    @property
    def lines(self: Any) -> tuple[int, ...]:
        return cell_lines(self.origins)

    @property
    def frames(self: Any) -> tuple[Frame, ...]:
        """Return each file and line that led to its operations, from the cell inward."""
        depths = itertools.zip_longest(*dict.fromkeys(origin.frames for origin in self.origins))
        return tuple(dict.fromkeys(frame for depth in depths for frame in depth if frame))

    @property
    def modules(self: Any) -> tuple[str, ...]:
        """Return the path of the innermost module around each of its operations."""
        return tuple(dict.fromkeys(origin.module for origin in self.origins if origin.module))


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
    # This is set if it is in other code. As a keyword, it doesn't shift a subclass's fields.
    place: Place | None = field(default=None, compare=False, repr=False, kw_only=True)

    @classmethod
    def about(cls, kind: str, origins: Iterable[Origin], message: str) -> "Finding":
        """Return a finding at the first of these operations. It names a line outside the cell."""
        origin = next((each for each in origins if each.places), None)
        line = innermost_line([origin] if origin else [])
        if not (origin and origin.where and origin.places[-1].source != CELL):
            return cls(kind, line, message)
        return cls(kind, line, f"{message} ({in_words(origin.where)})", place=origin.places[-1])


def in_words(frame: Frame) -> str:
    """Return words such as "modeling_gpt2.py, line 312"."""
    file, line = frame
    return f"line {line}" if file == CELL_NAME else f"{PurePath(file).name}, line {line}"
