"""Reads a jaxpr into the `jaxpr` stage: a node and an origin for each equation, bodies included."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kernelext.cell.sources import Sources
from kernelext.frontends.jax import sparse
from kernelext.frontends.jax.groups import Call, Groups, is_transposed, user_frames
from kernelext.frontends.jax.staging import Staged
from kernelext.model import Edge, Node, Origin, Place, Stage, Value
from kernelext.targets.xla.program import AbstractProgram, Tags, map_equations

_NAMED = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_LOOPS = {"scan", "while"}


def read(staged: Staged, sources: Sources) -> tuple[Stage, AbstractProgram]:
    tags = Tags()
    text, lines = _print(staged.jaxpr, tags)
    reader = _Reader(sources, tags, lines, text.split("\n"))
    reader.program(staged)
    links: dict[int, dict[Origin, None]] = collections.defaultdict(dict)
    for tag, spans in lines.items():
        for line, _ in spans:
            links[line].update(dict.fromkeys(tags.occurrences[tag]))
    stage = Stage(
        "jaxpr",
        "jaxpr",
        text,
        {line: tuple(origins) for line, origins in sorted(links.items()) if origins},
        tuple(reader.nodes),
        tuple(reader.terminals),
    )
    # Constants move to the host, so that a result keeps no device memory alive.
    consts = [np.asarray(c) if _is_plain_array(c) else c for c in staged.consts]
    labels = tuple(found.label for found in staged.inputs)
    return stage, AbstractProgram(staged.jaxpr, consts, labels, tuple(staged.outputs), tags)


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.extended
    )


def _print(jaxpr: Any, tags: Tags) -> tuple[str, dict[int, list[tuple[int, int]]]]:
    """JAX's own printout, and the line and column of each piece of each equation, by its tag."""

    # The printer reports which traceback each piece of text belongs to, whatever that object is.
    def mark(eqn: Any) -> Any:
        return {"source_info": eqn.source_info.replace(traceback=[tags.of(eqn)])}

    source_map: list[list[tuple[int, int, list[int]]]] = []
    marked = map_equations(jaxpr, mark)
    text = marked.pretty_print(use_color=False, source_map=source_map, width=100)
    if "\n" not in text and len(jaxpr.eqns) > 1:  # each equation needs a line of its own
        source_map.clear()
        text = marked.pretty_print(use_color=False, source_map=source_map, width=len(text) - 1)
    lines = collections.defaultdict(list)
    for number, spans in enumerate(source_map, 1):
        for start, _, (tag,) in spans:
            lines[tag].append((number, start))
    return str(text), lines


@dataclass
class _Scope:
    """A jaxpr being read: the whole program, or one use of a body."""

    group: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
    path: tuple[int, ...] = ()  # the tags of the enclosing equations
    backward: bool = False
    env: dict[Any, Edge] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)

    def edges(self, atoms: list[Any]) -> list[Edge | None]:
        return [self.env.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]


class _Reader:
    def __init__(
        self, sources: Sources, tags: Tags, lines: dict[int, list[tuple[int, int]]], text: list[str]
    ) -> None:
        self.nodes: list[Node] = []
        self.terminals: list[Node] = []
        self._sources, self._tags, self._lines, self._text = sources, tags, lines, text
        self._groups = Groups()

    def program(self, staged: Staged) -> None:
        scope = _Scope()
        owners = sparse.by_buffer(staged.sparse_inputs)
        variables = {
            id(f.value): v for v, f in zip(staged.jaxpr.invars, staged.inputs, strict=True)
        }
        for var, found in zip(staged.jaxpr.invars, staged.inputs, strict=True):
            if var in scope.env:
                continue
            if owner := owners.get(id(found.value)):
                node = self._sparse_input(owner)
                for output, key in enumerate(map(id, owner.buffers.values())):
                    if key in variables:
                        scope.env.setdefault(variables[key], Edge(node, output))
            else:
                scope.env[var] = self._terminal("input", found.label, var, [], ())
        results = self._body(staged.jaxpr, scope)
        for atom, label, edge in zip(staged.jaxpr.outvars, staged.outputs, results, strict=True):
            self._terminal("output", label, atom, [edge], ())

    def _next_id(self) -> int:
        return len(self.nodes) + len(self.terminals)

    def _terminal(
        self, op: str, name: str, atom: Any, inputs: list[Edge | None], group: tuple[str, ...]
    ) -> Edge:
        edges = tuple(filter(None, inputs))
        self.terminals.append(Node(self._next_id(), op, name, edges, (_value(atom.aval),), group))
        return Edge(self.terminals[-1].id, 0)

    def _sparse_input(self, array: sparse.Sparse) -> int:
        """One terminal, with an output for each buffer."""
        values = tuple(map(_value, array.buffers.values()))
        details = (("buffers", ", ".join(array.buffers)),)
        node = Node(
            self._next_id(), "input", array.label, (), values, details=details, layout=array.title
        )
        self.terminals.append(node)
        return node.id

    def _body(self, jaxpr: Any, scope: _Scope) -> list[Edge | None]:
        for var in jaxpr.constvars:
            scope.env[var] = self._terminal("constant", "constant", var, [], scope.group)
        for eqn in jaxpr.eqns:
            self._equation(eqn, scope)
        return scope.edges(jaxpr.outvars)

    def _equation(self, eqn: Any, scope: _Scope) -> None:
        frames = user_frames(eqn)
        backward = scope.backward or is_transposed(eqn)
        places = (*scope.places, *self._sources.places((f.filename, f.line) for f in frames))
        origin = self._sources.origin(places)
        tag = self._tags.of(eqn)
        self._tags.record((*scope.path, tag), origin, backward)
        outer = (*scope.group, *["backward"] * (backward and not scope.backward))
        group = self._groups.path(outer, scope.calls, eqn, frames)

        inputs, opens = scope.edges(eqn.invars), None
        if bodies := list(_bodies(eqn)):
            named = eqn.primitive.name in _NAMED and _function_name(eqn)
            opens = self._groups.unique(group, named or eqn.primitive.name.removesuffix("2"))
            operands, inputs = inputs, inputs[:1] if eqn.primitive.name == "cond" else []
            for part, body, span in bodies:
                inner = _Scope((*group, opens, *part), places, (*scope.path, tag), backward)
                inputs += self._enter(eqn, body, operands[span], inner)
        line, column = (self._lines.get(tag) or [(0, 0)])[0]
        variable = re.match(r"\s*(\w+):", self._text[line - 1][column:]) if line else None
        node = Node(
            self._next_id(),
            eqn.primitive.name,
            variable[1] if variable else "",
            tuple(dict.fromkeys(filter(None, inputs))),
            tuple(_value(var.aval) for var in eqn.outvars),
            group,
            (origin,),
            line or None,
            _details(eqn),
            opens,
        )
        self.nodes.append(node)
        scope.env.update({var: Edge(node.id, i) for i, var in enumerate(eqn.outvars)})

    def _enter(
        self, eqn: Any, body: Any, operands: list[Edge | None], scope: _Scope
    ) -> list[Edge | None]:
        """Read a body, and return what its equation's node takes from it."""
        aligned = len(operands) == len(body.invars)
        for index, var in enumerate(body.invars):
            edge = operands[index] if aligned else None
            if eqn.primitive.name in _LOOPS or not aligned:  # not the operand itself, but a slice
                edge = self._terminal("argument", f"argument {index}", var, [edge], scope.group)
            if edge:
                scope.env[var] = edge
        return self._body(body, scope) + ([] if aligned else operands)


def _bodies(eqn: Any) -> Iterator[tuple[tuple[str, ...], Any, slice]]:
    """Each nested jaxpr, with its subgroup and the operands that it takes."""
    params, name = eqn.params, eqn.primitive.name
    if name == "cond":
        for index, branch in enumerate(params["branches"]):
            yield (f"branch {index}",), branch.jaxpr, slice(1, None)
    elif name == "while":
        carry = params["cond_nconsts"] + params["body_nconsts"]
        yield ("body",), params["body_jaxpr"].jaxpr, slice(params["cond_nconsts"], None)
        test = slice(carry, None) if not params["cond_nconsts"] else slice(params["cond_nconsts"])
        yield ("condition",), params["cond_jaxpr"].jaxpr, test
    elif not name.startswith("scatter"):  # whose combiner is just its name again
        bodies = list(core.jaxprs_in_params(params))
        for index, body in enumerate(bodies):
            yield (f"part {index}",) * (len(bodies) > 1), body, slice(None)


def _function_name(eqn: Any) -> str:
    body = next(core.jaxprs_in_params(eqn.params))
    return str(eqn.params.get("name") or body.debug_info.func_name)


def _details(eqn: Any) -> tuple[tuple[str, str], ...]:
    literals = [
        (i, atom.val) for i, atom in enumerate(eqn.invars) if isinstance(atom, core.Literal)
    ]
    details = [(f"operand {index}", str(value)) for index, value in literals]
    for key, value in eqn.params.items():
        if value is None or any(True for _ in core.jaxprs_in_params({key: value})):
            continue
        if " at 0x" not in (shown := str(value)):
            details.append((key, shown[:200]))
    return tuple(details)


def _value(aval: Any) -> Value:
    shape = tuple(d if isinstance(d, int) else str(d) for d in getattr(aval, "shape", ()))
    return Value(shape, str(getattr(aval, "dtype", type(aval).__name__)))
