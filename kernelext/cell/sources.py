"""This module turns stack frames into places in the user's code, and collects the code to show."""

import ast
import inspect
import linecache
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from IPython.core.inputtransformer2 import TransformerManager

from kernelext.cell import files
from kernelext.cell.program import Program
from kernelext.cell.text import split_lines
from kernelext.model import Origin, Place, Source
from kernelext.model.source import CELL
from kernelext.support.users_code import is_users

Frame = tuple[str, int]  # file name and line
_DEFINITIONS = ast.FunctionDef | ast.ClassDef


class Sources:
    def __init__(self, program: Program) -> None:
        self.origins: list[Origin] = []
        self._program = program
        # For `kernelext.trace(f, x)`, the cell or file that defines `f` is shown as the cell.
        self._main = _defining_file(program.callee) or program.filename
        self._files = [self._main]
        self._known: dict[str, tuple[int, int] | None] = {}  # source index and line offset
        self._misplaced: set[Frame] = set()
        self._shared: dict[Hashable, Origin] = {}
        self._linked: dict[int, set[int]] = {}

    def origin(self, places: Iterable[Place]) -> Origin:
        self.origins.append(Origin(len(self.origins), tuple(dict.fromkeys(places))))
        return self.origins[-1]

    def shared_origin(self, key: Hashable, places: tuple[Place, ...]) -> Origin:
        """Return the same origin whenever the key and the places are the same."""
        if (key, places) not in self._shared:
            self._shared[key, places] = self.origin(places)
        return self._shared[key, places]

    def last_line(self) -> Origin:
        """Return an origin for the statement that gives the cell's outputs."""
        frame = self._program.filename, self._program.body[-1].lineno
        return self.shared_origin("end", self.places([frame]))

    def places(self, frames: Iterable[Frame]) -> tuple[Place, ...]:
        """Return a Place for each of these frames that is in the user's code, in order."""
        places = []
        for filename, line in frames:
            if filename not in self._known:
                self._known[filename] = self._identify(filename)
            if (known := self._known[filename]) and (filename, line) not in self._misplaced:
                self._linked.setdefault(known[0], set()).add(line)
                places.append(Place(known[0], line + known[1]))
        return tuple(places)

    def cell_line(self, frames: Iterable[Frame]) -> int | None:
        """Return the innermost line of the traced cell. The frames are listed outermost first."""
        return next((p.line for p in reversed(self.places(frames)) if p.source == CELL), None)

    def describe(self, frames: Iterable[Frame]) -> str:
        """Return " (In [3], line 2)" or the like if the innermost frame is outside the cell."""
        places = self.places(frames)
        if not places or places[-1].source == CELL:
            return ""
        return f" ({_label(self._files[places[-1].source])}, line {places[-1].line})"

    def shown(self) -> tuple[Source, ...]:
        sources = [self._excerpt(index, name) for index, name in enumerate(self._files)]
        if self._main == self._program.filename:
            sources[CELL] = Source("", tuple(enumerate(split_lines(self._program.text.typed), 1)))
        return tuple(sources)

    def _identify(self, filename: str) -> tuple[int, int] | None:
        if filename == self._program.filename:
            return (CELL, 0) if filename == self._main else None
        if not is_users(filename):
            return None
        linecache.checkcache(filename)  # a module may have been edited and reloaded
        if not linecache.getlines(filename):
            return None
        self._misplaced.update((filename, line) for line in files.misplaced_lines(filename))
        offset = files.stripped_lines(filename)
        if filename == self._main or self._is_this_cell(filename):
            return CELL, offset
        self._files.append(filename)
        return len(self._files) - 1, offset

    def _is_this_cell(self, filename: str) -> bool:
        """Say whether this is the magic's own cell, whose functions a line magic can call."""
        typed = TransformerManager().transform_cell(self._program.text.typed)
        return "".join(linecache.getlines(filename)).strip() == typed.strip()

    def _excerpt(self, index: int, filename: str) -> Source:
        """Return the definitions in this file that contain a line that something links to."""
        lines, linked = linecache.getlines(filename), self._linked.get(index, set())
        try:
            statements = ast.parse("".join(lines)).body
        except SyntaxError:  # the file was edited after it was imported
            spans = [range(n, n + 1) for n in sorted(linked) if n <= len(lines)]
        else:
            spans = list(_spans(statements, linked))
        offset = files.stripped_lines(filename)
        numbers = dict.fromkeys(n for span in spans for n in span)
        numbered = tuple((n + offset, lines[n - 1].rstrip("\r\n")) for n in numbers)
        return Source(_label(filename) if index != CELL else "", numbered)


def _spans(statements: Iterable[ast.stmt], linked: set[int]) -> Iterator[range]:
    for statement in statements:
        inside = linked.intersection(files.span(statement))
        nested = [s for s in getattr(statement, "body", []) if isinstance(s, _DEFINITIONS)]
        if inside and inside <= {line for definition in nested for line in files.span(definition)}:
            yield range(statement.lineno, statement.lineno + 1)  # the class's or function's heading
            yield from _spans(nested, inside)
        elif inside:
            yield files.span(statement)


def _label(filename: str) -> str:
    number = files.cell_number(filename)
    return Path(filename).name if number is None else f"In [{number}]"


def _defining_file(function: object) -> str | None:
    function = getattr(function, "forward", function)
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code and is_users(code.co_filename) and linecache.getlines(code.co_filename):
        return str(code.co_filename)
    return None
