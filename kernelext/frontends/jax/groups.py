"""Groups equations by the user's function calls and named scopes."""

import collections
import dis
import functools
import itertools
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelext.cell import files
from kernelext.targets.xla.program import TAG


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
    first: object  # its first equation
    start: UserFrame | None  # where in the function that was
    at: UserFrame | None = None

    def is_followed_by(self, equation: object, at: UserFrame | None, backward: bool) -> bool:
        """Whether this equation begins the loop's next call, which no traceback tells."""
        caller = self.site[0]
        # Calls may begin with different equations, as when the first converts a weak type.
        returned = at and at == self.start != self.at and not (at.in_loop or backward)
        return bool(caller and caller.in_loop and (equation == self.first or returned))


class Groups:
    def __init__(self) -> None:
        self._taken: collections.Counter[tuple[str, ...]] = collections.Counter()
        # The names of the forward calls from a site, which the backward pass undoes last first.
        self._forward: dict[object, list[str]] = collections.defaultdict(list)

    def unique(self, group: tuple[str, ...], name: str) -> str:
        self._taken[*group, name] += 1
        count = self._taken[*group, name]
        return name if count == 1 else f"{name} #{count}"

    def path(
        self, outer: tuple[str, ...], calls: list[Call], eqn: Any, frames: list[UserFrame]
    ) -> tuple[str, ...]:
        """`calls` are those that the last equation was in. They are updated for this one."""
        pairs = [(a, b) for a, b in itertools.pairwise(frames) if not b.function.startswith("<")]
        sites: list[tuple[UserFrame | None, str]] = [(caller, f.function) for caller, f in pairs]
        sites += [(None, name) for name in scopes(eqn)]
        inside: dict[int, UserFrame] = dict(enumerate(frame for _, frame in pairs))
        kept = 0
        for call, site in zip(calls, sites, strict=False):
            if call.site != site or call.group[: len(outer)] != outer:
                break
            kept += 1
        identity = (eqn.primitive, tuple(frames), [var.aval for var in eqn.outvars])
        for depth in reversed(range(kept)):
            if calls[depth].is_followed_by(identity, inside.get(depth), is_transposed(eqn)):
                kept = depth
                break
        del calls[kept:]
        for caller, name in sites[kept:]:
            parent = calls[-1].group if calls else outer
            label = self._label(parent, caller, name, is_transposed(eqn)) if caller else name
            calls.append(Call((caller, name), (*parent, label), identity, inside.get(len(calls))))
        for depth, call in enumerate(calls):
            call.at = inside.get(depth)
        return calls[-1].group if calls else outer

    def _label(self, parent: tuple[str, ...], caller: UserFrame, name: str, backward: bool) -> str:
        """A backward call is named after the forward one that it differentiates."""
        mirrored = tuple(part for part in parent if part != "backward")
        names = self._forward[mirrored, caller, name]
        if backward and names:
            self._taken[*parent, name] = max(
                self._taken[*parent, name], self._taken[*mirrored, name]
            )
            return names.pop()
        label = self.unique(parent, name)
        names += [label] * (not backward)
        return label


def is_transposed(eqn: Any) -> bool:
    return any(entry.name == "transpose" for entry in _entries(eqn, "Transform"))


def scopes(eqn: Any) -> list[str]:
    return [entry.name for entry in _entries(eqn, "Scope") if not TAG.fullmatch(entry.name)]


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
