"""This module finds the arguments that a hand-written Triton kernel may load or write through.

It follows names through the source, and ignores order and branches, so it may name too many.
"""

import ast
import builtins
import functools
from typing import Any, NamedTuple

from kernelext.backends.torch.triton.portable import is_jit

Names = frozenset[str]


class _Call(NamedTuple):
    """This is one call in a function, with the parameters that each of its operands comes from."""

    path: tuple[str, ...]
    receiver: Names
    positional: tuple[Names, ...]
    named: dict[str | None, Names]
    is_starred: bool


def written(jit: Any) -> set[str]:
    """Return the names of the parameters through which a function may store."""
    return _used(jit, ("store", "scatter", "atomic_"), ())


def loaded(jit: Any) -> set[str]:
    return _used(jit, ("load", "gather", "atomic_"), ())


def _used(jit: Any, verbs: tuple[str, ...], callers: tuple[Any, ...]) -> set[str]:
    parameters = list(jit.signature.parameters)
    if any(jit is caller for caller in callers):
        return set(parameters)
    scope, found = jit.get_capture_scope(), set[str]()
    calls, local = _calls(jit.src)
    for call in calls:
        first, last = call.path[0], call.path[-1]
        every = frozenset().union(*call.positional, *call.named.values())
        callee: Any = None if first in local else scope.get(first, vars(builtins).get(first))
        for name in call.path[1:]:
            callee = getattr(callee, name, None)
        last = getattr(callee, "__name__", last)  # it may be imported under another name
        if is_jit(callee) and not callee.__module__.startswith("triton.language"):
            given = dict(zip(callee.signature.parameters, call.positional, strict=False))
            inner = _used(callee, verbs, (*callers, jit))
            is_plain = not call.is_starred and inner <= {*given, *call.named}
            found.update(*((given | call.named)[n] for n in inner) if is_plain else [every])
        elif last.startswith(verbs):
            pointer = call.positional[0] if call.positional else every
            found |= call.receiver if callee is None else pointer
        elif callee is None and len(call.path) == 1:  # a function that was passed in
            found |= every
    return found


@functools.lru_cache(maxsize=256)
def _calls(source: str) -> tuple[list[_Call], Names]:
    nodes = list(ast.walk(ast.parse(source)))
    sources = {node.arg: frozenset([node.arg]) for node in nodes if isinstance(node, ast.arg)}
    flows: list[tuple[str, set[str]]] = []
    for node in nodes:
        value = getattr(node, "iter", None) or getattr(node, "value", None)
        for target in getattr(node, "targets", None) or [getattr(node, "target", None)]:
            if target and value:
                flows += [(name, _mentioned(value)) for name in _mentioned(target)]

    def origins(names: set[str]) -> Names:
        return frozenset().union(*(sources.get(name, ()) for name in names))

    before = None
    while before != sources:
        before = dict(sources)
        for name, used in flows:
            sources[name] = origins({name, *used})
    calls = [
        _Call(
            tuple(ast.unparse(node.func).split(".")),
            origins(_mentioned(node.func)),
            tuple(origins(_mentioned(each)) for each in node.args),
            {each.arg: origins(_mentioned(each.value)) for each in node.keywords},
            any(isinstance(each, ast.Starred) for each in node.args),
        )
        for node in nodes
        if isinstance(node, ast.Call)
    ]
    return calls, frozenset(sources)


def _mentioned(node: ast.AST) -> set[str]:
    """Return the names whose address an expression may hold. What is loaded holds none."""
    match node:
        case ast.Name(id=name):
            return {name}
        case ast.Attribute(attr="dtype" | "type" | "shape" | "block_shape"):
            return set()
        case ast.Call(func=ast.Attribute(attr=name)) if name.startswith(("load", "atomic_")):
            return set()
    return set().union(*map(_mentioned, ast.iter_child_nodes(node)))
