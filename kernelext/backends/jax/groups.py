"""This module groups equations by the model's modules, function calls and named scopes."""

import collections
import dis
import functools
import itertools
import linecache
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernelext.backends.jax import layers
from kernelext.backends.jax.layers import Piece
from kernelext.backends.jax.xla.program import TAG
from kernelext.cell import outline
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.support.users_code import is_shown, is_users, may_have_layers, package_of

# These scopes are a linen module's methods, `einsum`'s formulas and `remat`'s second forward pass.
_NO_MODULE = re.compile(r"\.|->|^rematted_computation$")


class UserFrame(NamedTuple):
    filename: str
    line: int
    function: str
    columns: tuple[int | None, ...]  # not its bytecode offset, which moves as Python specialises
    in_loop: bool
    owner: str = ""  # its class, if this is the `__call__` of a module
    last_line: int | None = None  # of the expression that is running


class _Site(NamedTuple):
    caller: UserFrame | None  # None for a named scope
    name: str
    kind: str = ""
    is_module: bool = False


@dataclass
class Call:
    """A Call is one call of a module or a user's function, or one stay in a named scope."""

    site: _Site
    outer: tuple[str, ...]
    group: tuple[str, ...]
    first: Any  # its first equation
    frames: list[UserFrame]  # that equation's frames
    start: UserFrame | None  # where in the function that equation was
    at: UserFrame | None = None
    has_moved: bool = False

    @property
    def piece(self) -> Piece:
        return Piece(self.group[-1], self.site.kind, self.site.is_module)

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
        sites, inside = _sites(tuple(frames), tuple(scopes(eqn)), _is_linen(eqn, frames))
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
        for site in sites[kept:]:
            parent, label = calls[-1].group if calls else outer, site.name
            if site.caller:
                label = layers.numbered(self._label(parent, site.caller, label, is_transposed(eqn)))
            start = inside.get(len(calls))
            calls.append(Call(site, outer, (*parent, label), eqn, frames, start))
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


@functools.lru_cache(maxsize=4096)
def _sites(
    frames: tuple[UserFrame, ...], names: tuple[str, ...], is_linen: bool
) -> tuple[list[_Site], dict[int, UserFrame]]:
    """Return the calls and scopes around an equation, and where it is in each call."""
    if is_linen:  # its scopes name its modules and their methods, so those frames add nothing
        scoped = list(_linen_scopes(names, [frame for frame in frames if frame.owner]))
        frames = tuple(itertools.takewhile(lambda frame: not frame.owner, frames))
    else:  # Equinox's scopes name only the class, which the frames have too
        scoped = [_Site(None, name) for name in names if not name.startswith("eqx.")]
    pairs = list(itertools.pairwise(frames[:1] * any(f.owner for f in frames[:1]) + frames))
    pairs = [(a, b) for a, b in pairs if b.owner or (is_users(b.filename) and b.function[0] != "<")]
    return [*(_called(*pair) for pair in pairs), *scoped], dict(enumerate(b for _, b in pairs))


def _linen_scopes(names: tuple[str, ...], calls: list[UserFrame]) -> Iterator[_Site]:
    is_module = [not _NO_MODULE.search(name) for name in names]
    frames, caller = iter(calls if sum(is_module) == len(calls) else ()), None
    for name, is_called in zip(names, is_module, strict=True):
        # A subclass that calls `super()` enters its own scope a second time.
        is_again = is_called and caller and "super(" in linecache.getline(*caller[:2])
        caller = next(frames, None) if is_called else caller
        kind = caller.owner if caller else _automatic(name)
        if not is_again:
            yield _Site(None, name, kind * is_called, is_called)


def _automatic(name: str) -> str:
    """Return the class in a name that Flax made up, such as `Dense_0`."""
    return made_up[1] if (made_up := re.fullmatch(r"([A-Z]\w*)_\d+", name)) else ""


def _called(caller: UserFrame, callee: UserFrame) -> _Site:
    if not callee.owner:
        return _Site(caller, callee.function)
    if caller is callee:  # it is the outermost frame of its jaxpr
        return _Site(None, callee.owner, callee.owner, True)
    name = layers.name_of_callee(
        caller.filename, caller.line, (caller.last_line, caller.columns[1])
    )
    return _Site(caller, name or callee.owner, callee.owner, True)


def _is_linen(eqn: Any, frames: list[UserFrame]) -> bool:
    if not scopes(eqn):  # a body's scopes start afresh, but it may keep the frames around it
        return any(frame.function == "wrapped_module_method" for frame in frames)
    codes = eqn.source_info.traceback.raw_frames()[0]
    return any(code.co_name == "_call_wrapped_method" for code in codes)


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
    """Return the named scopes around an equation, outermost first."""
    names = [entry.name for entry in _entries(eqn, "Scope") if not TAG.fullmatch(entry.name)]
    if not names[1:] or not is_transposed(eqn):
        return names
    # To transpose a `remat` or a `custom_jvp`, JAX enters the forward pass's scopes a second time.
    parts: list[list[str]] = [[]]
    for entry in eqn.source_info.name_stack.stack:
        if type(entry).__name__ != "Scope":
            parts += [[]] * (entry.name == "jvp")
        elif not TAG.fullmatch(entry.name):
            parts[-1].append(entry.name)
    pairs = itertools.pairwise([*filter(None, parts), []])
    return [name for part, later in pairs if later[: len(part)] != part for name in part]


def _entries(eqn: Any, kind: str) -> list[Any]:
    return [entry for entry in eqn.source_info.name_stack.stack if type(entry).__name__ == kind]


def cell_line(eqn: Any, program: Program) -> int | None:
    return Sources(program).cell_line((frame.filename, frame.line) for frame in user_frames(eqn))


def user_frames(eqn: Any) -> list[UserFrame]:
    """Return the user's frames, outermost first, as far as the enclosing jaxpr's function."""
    return list(_frames(eqn.source_info.traceback, is_users))


def model_frames(eqn: Any) -> list[UserFrame]:
    """Return those frames, with the ones in installed packages among them."""
    return list(_frames(eqn.source_info.traceback, is_shown))


@functools.lru_cache(maxsize=4096)  # the tracebacks of a model's layers are equal
def _frames(traceback: Any, is_wanted: Callable[[str], bool]) -> list[UserFrame]:
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    found = (
        _frame(code, code.co_filename, offset, type(traceback).code_addr2line)
        for code, offset in frames
        if is_wanted(code.co_filename)
    )
    return [frame for frame in found if frame][::-1]


@functools.lru_cache(maxsize=4096)
def _frame(code: types.CodeType, filename: str, offset: int, line_at: Any) -> UserFrame | None:
    line = line_at(code, offset)
    if package_of(filename) and outline.of(filename).only_hands_on(line):
        return None
    in_loop = any(start <= offset <= end for start, end in _loops(code))
    _, last_line, *columns = _positions(code)[offset // 2]
    is_call = re.search(r"(?:^|\.)([A-Za-z]\w*)\.__call__$", code.co_qualname)
    owner = is_call[1] if is_call and may_have_layers(filename) else ""
    return UserFrame(filename, line, code.co_name, tuple(columns), in_loop, owner, last_line)


@functools.lru_cache(maxsize=256)
def _positions(code: types.CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


@functools.lru_cache(maxsize=256)
def _loops(code: types.CodeType) -> list[tuple[int, int]]:
    return [(op.argval, op.offset) for op in dis.get_instructions(code) if "BACKWARD" in op.opname]
