"""This module names the modules of a JAX model, which JAX itself knows only as function calls."""

import ast
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelext.cell import outline
from kernelext.model import Module

EACH = "[]"  # this ends the name of a list whose layers are called in turn


class Piece(NamedTuple):
    """A Piece is one step of a path: a module, a named scope or a function's call."""

    label: str
    kind: str = ""
    is_module: bool = False


def name_of_callee(filename: str, line: int, end: tuple[int | None, ...]) -> str:
    """Return what a call's text names its module, as in `self.norm(x)`, or "" if nothing."""
    file = outline.of(filename)
    call = next((c for c in file.calls(line) if (c.end_lineno, c.end_col_offset) == end), None)
    callee = call and call.func
    while isinstance(callee, ast.Call) and callee.args:  # `jax.vmap(self.norm)(x)`
        callee = callee.args[0]
    if not isinstance(callee, ast.Name):
        text = ast.unparse(callee) if callee else ""
        return own[1] if (own := re.fullmatch(r"self\.([\w.]+(\[-?\d+\])?)", text)) else ""
    for loop in (each for each in reversed(file.around(line)) if isinstance(each, ast.For)):
        if callee.id in re.findall(r"\w+", ast.unparse(loop.target)):
            whole = r"(?:enumerate\(|zip\()?self\.(\w+)(?:\[:-?\d+\])?(?:\)|, (?!self).*)?"
            return own[1] + EACH if (own := re.fullmatch(whole, ast.unparse(loop.iter))) else ""
    return callee.id if callee.id == "model" else ""


def numbered(label: str) -> str:
    """Turn the third call of a list's layers, `blocks[] #3`, into `blocks[2]`."""
    return re.sub(r"\[\](?: #(\d+))?$", lambda call: f"[{int(call[1] or 1) - 1}]", label)


@functools.lru_cache(maxsize=4096)
def modules(pieces: tuple[Piece, ...]) -> tuple[Module, ...]:
    """Return the modules around an equation. If there are none, functions stand in for them."""
    chain: list[Module] = []
    for piece in _kept(pieces):
        label = piece.label.partition(", continued")[0]
        # An attribute is the same module at each call, but a class may be another instance.
        is_named = piece.is_module and label.partition(" #")[0] != piece.kind
        name = label.partition(" #")[0] if is_named else label
        chain.append(Module(f"{chain[-1].path}.{name}" if chain else name, piece.kind))
    return tuple(chain)


def _kept(pieces: tuple[Piece, ...]) -> Iterable[Piece]:
    # `einsum` names a scope after its formula.
    return [each for each in pieces if each.is_module] or [p for p in pieces if "->" not in p.label]
