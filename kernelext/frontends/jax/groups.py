"""Groups equations by the user's function calls and named scopes."""

import collections
import dis
import functools
import itertools
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelext.cell import files


class UserFrame(NamedTuple):
    filename: str
    line: int
    function: str
    columns: tuple[int | None, ...]  # not its bytecode offset, which moves as Python specialises
    in_loop: bool


@dataclass
class Call:
    """One call of a function of the user's, or one stay in a named scope."""

    site: tuple[UserFrame | None, str]
    group: tuple[str, ...]
    first: object  # its first equation: meeting that again means that the next call has begun


class Groups:
    def __init__(self) -> None:
        self._taken: collections.Counter[tuple[str, ...]] = collections.Counter()

    def unique(self, group: tuple[str, ...], name: str) -> str:
        self._taken[*group, name] += 1
        count = self._taken[*group, name]
        return name if count == 1 else f"{name} #{count}"

    def path(
        self, outer: tuple[str, ...], calls: list[Call], eqn: Any, frames: list[UserFrame]
    ) -> tuple[str, ...]:
        """`calls` are those that the last equation was in. They are updated for this one."""
        pairs = itertools.pairwise(frames)
        sites: list[tuple[UserFrame | None, str]]
        sites = [(caller, f.function) for caller, f in pairs if not f.function.startswith("<")]
        sites += [(None, entry.name) for entry in _entries(eqn, "Scope")]
        kept = 0
        for call, site in zip(calls, sites, strict=False):
            if call.site != site or call.group[: len(outer)] != outer:
                break
            kept += 1
        identity = (eqn.primitive, tuple(frames), [var.aval for var in eqn.outvars])
        # A traceback can't tell a loop's next call from the same one.
        for depth in reversed(range(kept)):
            caller = calls[depth].site[0]
            if caller and caller.in_loop and calls[depth].first == identity:
                kept = depth
                break
        del calls[kept:]
        for caller, name in sites[kept:]:
            parent = calls[-1].group if calls else outer
            label = self.unique(parent, name) if caller else name
            calls.append(Call((caller, name), (*parent, label), identity))
        return calls[-1].group if calls else outer


def is_transposed(eqn: Any) -> bool:
    return any(entry.name == "transpose" for entry in _entries(eqn, "Transform"))


def _entries(eqn: Any, kind: str) -> list[Any]:
    return [entry for entry in eqn.source_info.name_stack.stack if type(entry).__name__ == kind]


def user_frames(eqn: Any) -> list[UserFrame]:
    """Outermost first. JAX ends a traceback at the enclosing jaxpr's function."""
    traceback = eqn.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return [
        _frame(code, code.co_filename, offset, type(traceback).code_addr2line)
        for code, offset in frames
        if files.is_users(code.co_filename)
    ][::-1]


@functools.lru_cache(maxsize=4096)
def _frame(code: types.CodeType, filename: str, offset: int, line_at: Any) -> UserFrame:
    in_loop = any(start <= offset <= end for start, end in _loops(code))
    return UserFrame(
        filename, line_at(code, offset), code.co_name, _positions(code)[offset // 2][2:], in_loop
    )


@functools.lru_cache(maxsize=256)
def _positions(code: types.CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


@functools.lru_cache(maxsize=256)
def _loops(code: types.CodeType) -> list[tuple[int, int]]:
    return [(op.argval, op.offset) for op in dis.get_instructions(code) if "BACKWARD" in op.opname]
