"""A Sweep gives one Python variable each of several values in turn."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.support.errors import UsageError, unknown

_FORM = "--sweep takes a variable and its values, such as n=256,512,1024"
_PLAIN = (bool, int, float, str)  # a result keeps the values, and must not keep an array


@dataclass(frozen=True)
class Sweep:
    name: str | None = None
    values: tuple[Any, ...] = (None,)

    @classmethod
    def parse(cls, given: str | dict[str, Any] | None, program: Program) -> "Sweep":
        if given is None:
            return cls()
        name, values = _split(given)
        if not name.isidentifier() or not values or any(type(v) not in _PLAIN for v in values):
            raise UsageError(f"{_FORM}, not {given!r}.")
        used = [*program.reads, *sorted(Reach.of(program).helpers_use)]
        if program.callee and name not in program.local:
            raise unknown("argument to sweep", name, list(program.local)[1:])
        if name not in used:
            if name in program.names.stored:
                raise UsageError(f"The cell sets `{name}` itself. Remove that line to sweep it.")
            raise unknown("variable to sweep", name, used)
        return cls(name, tuple(dict.fromkeys(values)))

    @contextlib.contextmanager
    def set_to(self, value: Any, program: Program) -> Iterator[None]:
        if self.name is None:
            yield
            return
        scope = program.local if self.name in program.local else program.namespace
        before = {self.name: scope[self.name]} if self.name in scope else {}
        try:
            scope[self.name] = value
            yield
        finally:
            scope.update(before) if before else scope.pop(self.name, None)


def _split(given: object) -> tuple[str, list[Any]]:
    if isinstance(given, dict) and len(given) == 1:
        [(name, values)] = given.items()
        return str(name), list(values) if isinstance(values, Iterable) else []
    name, _, text = str(given).partition("=")
    try:
        return name.strip(), list(ast.literal_eval(f"[{text}]"))
    except (ValueError, SyntaxError):
        raise UsageError(f"{_FORM}, not {given!r}.") from None
