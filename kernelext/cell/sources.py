"""This module turns stack frames into places in the model's code, and collects the code to show."""

import inspect
import linecache
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from kernelext.cell import files, outline
from kernelext.cell.program import Program
from kernelext.cell.text import split_lines
from kernelext.model import Finding, Module, Origin, Place, Source
from kernelext.model.source import CELL, CELL_NAME
from kernelext.model.source import Frame as Frame
from kernelext.support.users_code import LAYER_LIBRARIES, is_users, may_have_layers, package_of

_UNLINKED = "{}, so its operations link only to their modules, and to the lines that call them."


class _File(NamedTuple):
    name: str  # as a Frame has it
    offset: int  # from Python's line numbers to the editor's
    package: str = ""
    is_cell: bool = False


class Sources:
    def __init__(self, program: Program) -> None:
        self.origins: list[Origin] = []
        self._program = program
        # For `kernelext.trace(f, x)`, the cell or file that defines `f` is shown as the cell.
        self._main = _defining_file(program.callee) or program.filename
        self._indices = {self._main: CELL}
        self._known: dict[str, _File | None] = {}
        self._misplaced: set[Frame] = set()
        self._shared: dict[Hashable, Origin] = {}
        self._linked: dict[int, set[int]] = {}
        self._located: dict[tuple[Frame, ...], Origin] = {}
        self._chains: dict[tuple[Module, ...], tuple[Module, ...]] = {}
        self._unlinked: dict[str, None] = {}

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Say which code did work, but can't be shown."""
        return tuple(Finding("no_source", None, _UNLINKED.format(why)) for why in self._unlinked)

    def origin(self, places: Iterable[Place]) -> Origin:
        self.origins.append(Origin(len(self.origins), tuple(dict.fromkeys(places))))
        return self.origins[-1]

    def operation(
        self, op: str, frames: Iterable[Frame], modules: tuple[Module, ...] = ()
    ) -> Origin:
        """Return a new origin for an operation that these frames, outermost first, led to."""
        at, chain = self._locate(frames), self._chains.setdefault(modules, modules)
        self.origins.append(Origin(len(self.origins), at.places, op, at.frames, chain, at.where))
        return self.origins[-1]

    def shared_origin(self, key: Hashable, places: tuple[Place, ...]) -> Origin:
        """Return the same origin whenever the key and the places are the same."""
        if (key, places) not in self._shared:
            self._shared[key, places] = self.origin(places)
        return self._shared[key, places]

    def shared_operation(
        self, key: Hashable, op: str, frames: tuple[Frame, ...], modules: tuple[Module, ...] = ()
    ) -> Origin:
        if (whole := (key, op, self.places(frames), modules)) not in self._shared:
            self._shared[whole] = self.operation(op, frames, modules)
        return self._shared[whole]

    def last_line(self) -> Origin:
        """Return an origin for the statement that gives the cell's outputs."""
        frame = self._program.filename, self._program.body[-1].lineno
        return self.shared_operation("end", "", (frame,))

    def places(self, frames: Iterable[Frame]) -> tuple[Place, ...]:
        """Return a Place for each of these frames that is in the model's code, and show those."""
        return self._locate(frames).places

    def cell_line(self, frames: Iterable[Frame]) -> int | None:
        """Return the innermost line of the traced cell. The frames are listed outermost first."""
        own = self.places(frame for frame in frames if not package_of(frame[0]))
        return next((place.line for place in reversed(own) if place.source == CELL), None)

    def describe(self, frames: Iterable[Frame]) -> str:
        """Return " (In [3], line 2)" or the like if the innermost frame is outside the cell."""
        return self.finding("", frames, "").message

    def finding(self, kind: str, frames: Iterable[Frame], message: str) -> Finding:
        """Return a finding at the cell's line, which names the innermost line too."""
        return Finding.about(kind, [self._locate(frames)], message)

    def shown(self) -> tuple[Source, ...]:
        sources = [self._excerpt(index, name) for name, index in self._indices.items()]
        if self._main == self._program.filename:
            sources[CELL] = Source("", tuple(enumerate(split_lines(self._program.text.typed), 1)))
        return tuple(sources)

    def _locate(self, frames: Iterable[Frame]) -> Origin:
        """Return an origin with no id, which has the places of these frames."""
        if (key := tuple(frames)) not in self._located:
            kept = [(name, n, file) for name, n in key if (file := self._file(name, n))]
            places = {}
            for name, line, file in _of_the_model(kept):
                index = CELL if file.is_cell else self._indices.setdefault(name, len(self._indices))
                self._linked.setdefault(index, set()).add(line)
                places[Place(index, line + file.offset)] = file.name, line + file.offset
            named = tuple((file.name, line + file.offset) for _, line, file in kept)
            where = next(reversed(places.values()), None)
            self._located[key] = Origin(-1, tuple(places), "", named, (), where)
        return self._located[key]

    def _file(self, filename: str, line: int) -> _File | None:
        """Return the file of a frame, unless that frame is no part of the model."""
        if filename not in self._known:
            self._known[filename] = self._identify(filename)
        if not (file := self._known[filename]):
            return None
        if (filename, line) in self._misplaced:
            self._unlinked[f"`{Path(filename).name}` has changed since it was imported"] = None
            return None
        return None if file.package and outline.of(filename).only_hands_on(line) else file

    def _identify(self, filename: str) -> _File | None:
        if filename == self._program.filename:
            return _File(CELL_NAME, 0, is_cell=True) if filename == self._main else None
        if not ((package := package_of(filename)) or is_users(filename)):
            return None
        linecache.checkcache(filename)  # a module may have been edited and reloaded
        if package:
            return self._installed(filename, package)
        if not linecache.getlines(filename):
            return None
        self._misplaced.update((filename, line) for line in files.misplaced_lines(filename))
        offset = files.stripped_lines(filename)
        if filename != self._main and self._is_this_cell(filename):
            return _File(CELL_NAME, offset, is_cell=True)
        name = filename if files.cell_number(filename) is None else _label(filename)
        return _File(name, offset, is_cell=filename == self._main)

    def _installed(self, filename: str, package: str) -> _File | None:
        if not Path(filename).is_file():
            why = f"`{package}` was installed without its source"
        elif files.has_changed(filename):
            why = f"`{Path(filename).name}` of `{package}` has changed since it was imported"
        else:
            return _File(filename, 0, package)
        self._unlinked[why] = None
        return None

    def _is_this_cell(self, filename: str) -> bool:
        """Say whether this is the magic's own cell, whose functions a line magic can call."""
        typed = TransformerManager().transform_cell(self._program.text.typed)
        return "".join(linecache.getlines(filename)).strip() == typed.strip()

    def _excerpt(self, index: int, filename: str) -> Source:
        """Return the user's own definitions whole, and of a package's only what did work."""
        linked, package = self._linked.get(index, set()), package_of(filename)
        file = outline.of(filename)
        lines = file.statements(linked) if package else file.definitions(linked)
        offset = files.stripped_lines(filename)
        numbered = tuple((n + offset, text) for n, text in lines.items())
        return Source(_label(filename) if index != CELL else "", numbered, package)


def _of_the_model(frames: list[tuple[str, int, _File]]) -> Iterator[tuple[str, int, _File]]:
    """Leave out a library of layers, unless the model itself is one of its modules."""
    if not any(file.package in LAYER_LIBRARIES for *_, file in frames):
        yield from frames
        return
    is_inside = False
    for name, line, file in frames:
        is_forward = may_have_layers(name) and outline.of(name).is_forward(line)
        if file.package not in LAYER_LIBRARIES or (is_forward and not is_inside):
            yield name, line, file
        is_inside |= is_forward


def _label(filename: str) -> str:
    number = files.cell_number(filename)
    return Path(filename).name if number is None else f"In [{number}]"


def _defining_file(function: object) -> str | None:
    function = getattr(function, "forward", function)
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code and is_users(code.co_filename) and linecache.getlines(code.co_filename):
        return str(code.co_filename)
    return None
