"""This module groups equations by the user's function calls and named scopes."""

import collections
import dis
import functools
import itertools
import types
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernelext.backends.jax.xla.program import TAG
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.support.users_code import is_users


class UserFrame(NamedTuple):
    filename: str
    line: int
    function: str
    columns: tuple[int | None, ...]  # not its bytecode offset, which moves as Python specialises
    in_loop: bool


@dataclass
class Call:
    """A Call is one call of a function of the user's, or one stay in a named scope."""

    site: tuple[UserFrame | None, str]
    outer: tuple[str, ...]
    group: tuple[str, ...]
    first: Any  # its first equation
    frames: list[UserFrame]  # that equation's frames
    start: UserFrame | None  # where in the function that equation was
    at: UserFrame | None = None
    has_moved: bool = False

    def is_followed_by(self, eqn: Any, frames: list[UserFrame], at: UserFrame | None) -> bool:
        """Guess whether this equation begins a loop's next call, as no traceback says so."""
        caller = self.site[0]
        if not (caller and caller.in_loop):
            return False
        # Calls may begin with different equations, as when the first converts a weak type.
        if at and at == self.start != self.at and not (at.in_loop or is_transposed(eqn)):
            return True
        if frames != self.frames or _kind(eqn) != _kind(self.first):
            return False
        return self.has_moved or _is_again(self.first, eqn)


class Groups:
    def __init__(self) -> None:
        self._taken: collections.Counter[tuple[str, ...]] = collections.Counter()
        # The names of the forward calls from each site. The backward pass meets them in reverse.
        self._forward: dict[object, list[str]] = collections.defaultdict(list)
        self._paused: dict[tuple[str, ...], list[Call]] = {}  # those that a backward pass broke off

    def unique(self, group: tuple[str, ...], name: str) -> str:
        self._taken[*group, name] += 1
        count = self._taken[*group, name]
        return name if count == 1 else f"{name} #{count}"

    def path(
        self, outer: tuple[str, ...], calls: list[Call], eqn: Any, frames: list[UserFrame]
    ) -> tuple[str, ...]:
        """Return the equation's group, and update `calls`, which the previous equation was in."""
        pairs = [(a, b) for a, b in itertools.pairwise(frames) if not b.function.startswith("<")]
        sites: list[tuple[UserFrame | None, str]] = [(caller, f.function) for caller, f in pairs]
        sites += [(None, name) for name in scopes(eqn)]
        inside: dict[int, UserFrame] = dict(enumerate(frame for _, frame in pairs))
        kept = 0
        for call, site in zip(calls, sites, strict=False):
            if call.site != site or call.outer != outer:
                break
            kept += 1
        for depth in reversed(range(kept)):
            if calls[depth].is_followed_by(eqn, frames, inside.get(depth)):
                kept = depth
                break
        if not kept and calls and len(calls[0].outer) < len(outer):
            self._paused[calls[0].outer] = list(calls)
        elif not kept and outer in self._paused:
            # The calls that took a gradient go on after its backward pass.
            calls.clear()
            for call, site in zip(self._paused.pop(outer), sites, strict=False):
                if call.site != site:
                    break
                group = (*calls[-1].group, call.group[-1]) if calls else self._resumed(call)
                calls.append(replace(call, group=group, has_moved=True))
            kept = len(calls)
        del calls[kept:]
        for caller, name in sites[kept:]:
            parent = calls[-1].group if calls else outer
            label = self._label(parent, caller, name, is_transposed(eqn)) if caller else name
            start = inside.get(len(calls))
            calls.append(Call((caller, name), outer, (*parent, label), eqn, frames, start))
        for depth, call in enumerate(calls):
            call.at = inside.get(depth)
            call.has_moved = call.has_moved or frames != call.frames
        return calls[-1].group if calls else outer

    def _resumed(self, call: Call) -> tuple[str, ...]:
        name = call.group[-1].partition(", continued")[0]
        return (*call.outer, self.unique(call.outer, f"{name}, continued"))

    def body(self, parent: tuple[str, ...], name: str, eqn: Any, siblings: list[Any]) -> str:
        """Return the label of an equation's body."""
        site = tuple(user_frames(eqn))
        names = self._forward[_mirrored(parent), site, name]
        if name == "remat" and is_transposed(eqn) and not names:  # its forward half is inlined
            alike = (e for e in siblings if e.primitive is eqn.primitive and is_transposed(e))
            names += [self.unique(parent, name) for e in alike if tuple(user_frames(e)) == site]
        return self._label(parent, site, name, is_transposed(eqn))

    def _label(self, parent: tuple[str, ...], site: object, name: str, backward: bool) -> str:
        """Return a call's label. A backward call takes that of the call that it differentiates."""
        mirrored = _mirrored(parent)
        names = self._forward[mirrored, site, name]
        if backward and names:
            taken = max(self._taken[*parent, name], self._taken[*mirrored, name])
            self._taken[*parent, name] = taken
            return names.pop()
        label = self.unique(parent, name)
        names += [label] * (not backward)
        return label


def _mirrored(group: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part for part in group if part != "backward")


def _kind(eqn: Any) -> object:
    return eqn.primitive, [var.aval for var in eqn.outvars]


def _is_again(first: Any, eqn: Any) -> bool:
    """Say whether both come from one step of a library function, as `gelu` has many alike."""
    a, b = first.source_info.traceback, eqn.source_info.traceback
    # One equation's transpose can be several, which share its operand.
    shares = is_transposed(eqn) and any(x is y for x in first.invars[:2] for y in eqn.invars[:2])
    return not shares and [f.line_num for f in a.frames] == [f.line_num for f in b.frames]


def is_transposed(eqn: Any) -> bool:
    return any(entry.name == "transpose" for entry in _entries(eqn, "Transform"))


def scopes(eqn: Any) -> list[str]:
    return [entry.name for entry in _entries(eqn, "Scope") if not TAG.fullmatch(entry.name)]


def _entries(eqn: Any, kind: str) -> list[Any]:
    return [entry for entry in eqn.source_info.name_stack.stack if type(entry).__name__ == kind]


def cell_line(eqn: Any, program: Program) -> int | None:
    return Sources(program).cell_line((frame.filename, frame.line) for frame in user_frames(eqn))


def user_frames(eqn: Any) -> list[UserFrame]:
    """Return the user's frames, outermost first, as far as the enclosing jaxpr's function."""
    traceback = eqn.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return [
        _frame(code, code.co_filename, offset, type(traceback).code_addr2line)
        for code, offset in frames
        if is_users(code.co_filename)
    ][::-1]


@functools.lru_cache(maxsize=4096)
def _frame(code: types.CodeType, filename: str, offset: int, line_at: Any) -> UserFrame:
    in_loop = any(start <= offset <= end for start, end in _loops(code))
    columns = _positions(code)[offset // 2][2:]
    return UserFrame(filename, line_at(code, offset), code.co_name, columns, in_loop)


@functools.lru_cache(maxsize=256)
def _positions(code: types.CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


@functools.lru_cache(maxsize=256)
def _loops(code: types.CodeType) -> list[tuple[int, int]]:
    return [(op.argval, op.offset) for op in dis.get_instructions(code) if "BACKWARD" in op.opname]
