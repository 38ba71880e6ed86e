"""This module names the Refs in a jaxpr, and finds the effects on them and the order of those."""

import ast
import contextlib
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kernelext.backends.jax.groups import UserFrame, is_transposed, scopes, user_frames
from kernelext.backends.jax.jaxprs import PALLAS, bodies_of, variables

_KINDS = {"get": "read", "swap": "write", "addupdate": "accumulate", "freeze": "free"}
_KINDS |= {"free_ref": "free", "new_ref": "create", "empty_ref": "create"}
_KINDS |= {"debug_print": "print", "pure_callback": "callback"}
_BY_EFFECT = {"Accum": "accumulate", "Write": "write", "Read": "read", "Debug|IO": "callback"}
_VARIABLE = re.compile(r"\b[a-z]+\b")
_INDEXED = re.compile(r"(?<![:\w<{])[a-z]+((?:\[[^\]]*\])+)")


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def refill(ref: Any, contents: Any) -> None:
    """Unlike `ref[...] =`, this can change the device, and mends a Ref that a failed run lost."""
    ref._refs = jax.new_ref(contents)._refs


def has_any(jaxpr: Any) -> bool:
    """Say whether there are Refs outside Pallas kernels, which discharging leaves as they are."""
    inner = (b for eqn in jaxpr.eqns if eqn.primitive.name not in PALLAS for b in bodies_of(eqn))
    made = any(_KINDS.get(eqn.primitive.name) == "create" for eqn in jaxpr.eqns)
    return made or any(map(is_ref, jaxpr.invars)) or any(map(has_any, inner))


def effect(eqn: Any) -> str | None:
    """Return the effect of an equation with no body. Pallas's many are known by their classes."""
    if eqn.primitive.name in _KINDS or not eqn.effects:
        return _KINDS.get(eqn.primitive.name)
    names = " ".join(type(each).__name__ for each in eqn.effects)
    return next((kind for word, kind in _BY_EFFECT.items() if re.search(word, names)), "effect")


def index(eqn: Any, printed: str, names: dict[Any, str]) -> str | None:
    """Return the index in an equation's `printed` text, with the user's `names` for variables."""
    if not (match := _INDEXED.search(printed)):
        return None
    letters = list(dict.fromkeys(_VARIABLE.findall(match[1])))
    operands = eqn.invars[1 if eqn.primitive.name == "get" else 2 :]
    indices = list(dict.fromkeys(variables(operands)))
    known = dict(zip(letters, indices, strict=True)) if len(letters) == len(indices) else {}
    return _VARIABLE.sub(lambda found: names.get(known.get(found[0]), found[0]), match[1])


def created_name(eqn: Any) -> str | None:
    """Return the variable that a new Ref is assigned to, or the named scope that a flag gave it."""
    frames = user_frames(eqn)[::-1]
    # A Ref's gradient is made where the Ref was last used.
    last_use = map(_used, frames[:1] * is_transposed(eqn))
    names = itertools.chain(last_use, map(_assigned, frames), reversed(scopes(eqn)))
    name = next(filter(None, names), None)
    return f"grad {name}" if name and is_transposed(eqn) else name


def argument_names(eqn: Any, body: Any) -> list[str]:
    """Return the names that a Pallas kernel or a loop's body gives its arguments."""
    names = body.debug_info.arg_names or ()
    if len(names) != len(body.invars):
        names = [""] * len(body.invars)
    return [name or f"argument {at}" for at, name in enumerate(names)]


def _assigned(frame: UserFrame) -> str | None:
    def paired(target: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                yield from paired(*pair)
        else:
            yield target, value

    for node in _enclosing(frame):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = paired(targets[0], node.value)
            return next((ast.unparse(name) for name, value in pairs if _holds(value, frame)), None)
    return None


def _used(frame: UserFrame) -> str | None:
    """Return the `r` of the `r[0]` or `freeze(r)` that a frame is running."""
    for node in _enclosing(frame):
        if isinstance(node, ast.Subscript):
            return ast.unparse(node.value)
        if isinstance(node, ast.Call) and node.args:
            return None if "new_ref" in ast.unparse(node.func) else ast.unparse(node.args[0])
    return None


def _holds(node: Any, frame: UserFrame) -> bool:
    at = (frame.line, frame.columns[0] or 0)
    if not node:
        return False
    return bool((node.lineno, node.col_offset) <= at < (node.end_lineno, node.end_col_offset))


def _enclosing(frame: UserFrame) -> list[Any]:
    """Return the syntax nodes around a frame's position, innermost first."""
    nodes = _nodes("".join(linecache.getlines(frame.filename)))
    return [node for node in reversed(nodes) if _holds(node, frame)]


@functools.lru_cache(maxsize=16)
def _nodes(source: str) -> list[Any]:
    kinds = ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.Subscript | ast.Call
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    except SyntaxError:  # the file was edited after it was imported
        return []


class Order:
    """An Order holds the nodes that the next use of one Ref has to wait for."""

    def __init__(self, name: str, *writes: int) -> None:
        self.name = name
        self.writes: tuple[int, ...] = writes
        self.reads: tuple[int, ...] = ()
        self.has_changed = False

    def use(self, node: int, changes: bool) -> tuple[int, ...]:
        after = (changes and self.reads) or self.writes
        if changes:
            self.writes, self.reads, self.has_changed = (node,), (), True
        else:
            self.reads += (node,)
        return after


@contextlib.contextmanager
def alternatives(orders: list[Order]) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each branch. No branch waits for another; later uses do."""
    before = {order: (order.writes, order.reads) for order in orders}
    ends: dict[Order, list[tuple[int, ...]]] = {order: [] for order in orders}

    def next_branch() -> None:
        for order, start in before.items():
            ends[order] += [order.writes, order.reads]
            order.writes, order.reads = start

    yield next_branch
    for order, both in ends.items():
        order.writes, order.reads = (tuple(dict.fromkeys(sum(both[at::2], ()))) for at in (0, 1))


def uses_after_freeze(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each use of a frozen Ref, with the equation that froze it. JAX doesn't check this."""
    frozen: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        if not eqn.effects:
            continue
        yield from ((eqn, frozen[a]) for a in eqn.invars if is_ref(a) and a in frozen)
        if effect(eqn) == "free":
            frozen[eqn.invars[0]] = eqn
        for body in bodies_of(eqn):
            yield from uses_after_freeze(body)
