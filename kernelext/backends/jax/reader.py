"""This module reads a jaxpr into a Stage: its text, and a node for each equation at any depth."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelext.backends.jax import costs, hooks, layers, refs, sharding
from kernelext.backends.jax.groups import (
    Call,
    Groups,
    is_transposed,
    model_frames,
    scopes,
    user_frames,
)
from kernelext.backends.jax.jaxprs import bodies_of, used_variables
from kernelext.backends.jax.sparse import Input
from kernelext.backends.jax.xla import exported
from kernelext.backends.jax.xla.program import EXPORTED, map_equations
from kernelext.model import Edge, Module, Node, Origin, Stage, Value

_NAMED = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_LOOPS = {"scan", "while"}

# This finds origins, given an equation after those that enclose it, whether it is a backward one,
# and its modules.
Placer = Callable[[tuple[Any, ...], bool, tuple[Module, ...]], tuple[Origin, ...]]
Operand = Edge | refs.Order | None  # a Ref has an Order of its uses, in place of an Edge


def _print(jaxpr: Any) -> tuple[str, dict[int, list[tuple[int, int]]]]:
    """Return JAX's own printout and, by each equation's id, the line and column of its pieces."""

    # The printer reports which traceback each piece of text belongs to, whatever that object is.
    def mark(eqn: Any) -> Any:
        return {"source_info": eqn.source_info.replace(traceback=[id(eqn)])}

    source_map: list[list[tuple[int, int, list[int]]]] = []
    marked = map_equations(jaxpr, mark)
    text = marked.pretty_print(use_color=False, source_map=source_map, width=100)
    if "\n" not in text and len(jaxpr.eqns) > 1:  # each equation needs a line of its own
        source_map.clear()
        text = marked.pretty_print(use_color=False, source_map=source_map, width=len(text) - 1)
    lines = collections.defaultdict(list)
    for number, spans in enumerate(source_map, 1):
        for start, _, (key,) in spans:
            lines[key].append((number, start))
    return str(text), lines


@dataclass
class _Scope:
    """A _Scope is a jaxpr that is being read: the whole program, or one use of a body."""

    group: tuple[str, ...] = ()
    path: tuple[Any, ...] = ()  # the enclosing equations
    backward: bool = False
    env: dict[Any, Operand] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    jaxpr: Any = None
    runs: int = 1
    bounded: bool = True  # false inside a `while`, where `runs` counts one iteration
    names: dict[Any, str] = field(default_factory=dict)  # the user's names for its inputs
    pieces: tuple[layers.Piece, ...] = ()  # the calls around the enclosing equation
    function: tuple[layers.Piece, ...] = ()  # the jitted function that it is the body of

    @functools.cached_property
    def used(self) -> set[Any]:
        return used_variables(self.jaxpr)

    def operands(self, atoms: list[Any]) -> list[Operand]:
        kind = hooks.Var
        return [self.env.get(atom) if isinstance(atom, kind) else None for atom in atoms]


class Reader:
    def __init__(
        self, jaxpr: Any, place: Placer, sized: Callable[[Any], Any] = lambda eqn: eqn
    ) -> None:
        """`sized` gives the equation to count in place of one that has symbolic sizes."""
        self._jaxpr, self._place, self._sized = jaxpr, place, sized
        text, self._spans = _print(jaxpr)
        self._text = text.split("\n")
        self._nodes: list[Node] = []
        self._terminals: list[Node] = []
        self._links: dict[int, dict[Origin, None]] = collections.defaultdict(dict)
        self._labels: dict[int, str] = {}  # the inputs' labels, by node id
        self._groups = Groups()
        self._names = Groups()  # makes the names of Refs unique
        self._made: dict[object, Any] = {}  # the first equation of each call that makes a Ref
        self._in_order = refs.Order("")  # ordered prints and callbacks wait for each other

    def stage(self, name: str, inputs: Sequence[Input], outputs: Sequence[str]) -> Stage:
        scope, invars = _Scope(), self._jaxpr.invars
        for each in inputs:
            if each.layout is None:
                (at,) = each.positions
                scope.env[invars[at]] = self._entry("input", each.label, invars[at], [], scope)
                continue
            # A sparse array is one terminal, with an output for each buffer.
            values, details = each.buffers.values(), (("buffers", ", ".join(each.buffers)),)
            node = Node(self._next_id(), "input", each.label, (), tuple(map(_value, values)))
            self._terminals.append(replace(node, details=details, layout=each.layout))
            for at, output in each.positions.items():
                scope.env[invars[at]] = Edge(node.id, output)
        results = self._body(self._jaxpr, scope)
        for atom, label, edge in zip(self._jaxpr.outvars, outputs, results, strict=True):
            self._terminal("output", label, atom, [edge], scope)
        links = {line: tuple(origins) for line, origins in sorted(self._links.items()) if origins}
        text = "\n".join(self._text)
        return Stage(name, "jaxpr", text, links, tuple(self._nodes), tuple(self._terminals))

    def _next_id(self) -> int:
        return len(self._nodes) + len(self._terminals)

    def _terminal(
        self, op: str, name: str, atom: Any, inputs: list[Operand], scope: _Scope
    ) -> Edge:
        node = Node(
            self._next_id(),
            op,
            name,
            _edges(inputs),
            (_value(atom.aval),),
            scope.group,
            sharding=sharding.of_type(atom.aval),
            backward=scope.backward,
            ref=name if refs.is_ref(atom) else None,
        )
        self._terminals.append(node)
        self._labels |= {node.id: name} if op == "input" else {}
        return Edge(node.id, 0)

    def _entry(self, op: str, name: str, var: Any, inputs: list[Operand], scope: _Scope) -> Operand:
        if not refs.is_ref(var):
            scope.names |= {var: name} if op != "constant" and " " not in name else {}
            return self._terminal(op, name, var, inputs, scope)
        name = self._names.unique(scope.group, name)
        return refs.Order(name, self._terminal(op, name, var, inputs, scope).node)

    def _body(self, jaxpr: Any, scope: _Scope) -> list[Operand]:
        scope.jaxpr = jaxpr
        for var in jaxpr.constvars:
            scope.env[var] = self._entry("constant", "constant", var, [], scope)
        for eqn in jaxpr.eqns:
            self._equation(eqn, scope)
        return scope.operands(jaxpr.outvars)

    def _equation(self, eqn: Any, scope: _Scope) -> None:
        backward = scope.backward or is_transposed(eqn)
        outer = (*scope.group, *["backward"] * (backward and not scope.backward))
        frames = model_frames(eqn)
        group = self._groups.path(outer, scope.calls, eqn, frames)
        own = scope.function if frames else ()  # else that is one of JAX's, such as `relu`
        pieces = (*scope.pieces, *own, *(call.piece for call in scope.calls))
        origins = self._place((*scope.path, eqn), backward, layers.modules(pieces))

        operands, opens, sized = scope.operands(eqn.invars), None, self._sized(eqn)
        if bodies := list(_bodies(eqn)):
            named = eqn.primitive.name in _NAMED and _function_name(eqn)
            name = named or eqn.primitive.name.removesuffix("2")
            opens = self._groups.body(group, name, eqn, scope.jaxpr.eqns)
            inner = _Scope((*group, opens), (*scope.path, eqn), backward, pieces=pieces)
            inner.function = (layers.Piece(opens),) * bool(named)
            trips = costs.trips(sized)
            inner.runs = scope.runs * (1 if trips is None else trips)
            inner.bounded = scope.bounded and trips is not None
            operands = self._call(eqn, bodies, operands, inner)
        spans = self._spans.get(id(eqn), [])
        for line, _ in spans:
            self._links[line].update(dict.fromkeys(origins))
        line, column = spans[0] if spans else (0, 0)
        printed = self._text[line - 1][column:] if line else ""
        count = exported.flops if eqn.primitive.name == EXPORTED else costs.flops
        flops = 0 if bodies else count(sized)
        variable = re.match(r"\s*(\w+):", printed)
        node = Node(
            self._next_id(),
            eqn.primitive.name,
            variable[1] if variable else "",
            _edges(operands),
            tuple(_value(var.aval) for var in eqn.outvars),
            group,
            origins,
            line or None,
            _details(eqn) + _repeats(operands),
            opens,
            flops=None if flops is None else flops * scope.runs,
            nbytes=0 if bodies else costs.nbytes(sized) * scope.runs,
            runs=scope.runs if scope.bounded else None,
            sharding=sharding.of_equation(eqn),
            backward=backward,
        )
        scope.env.update({var: Edge(node.id, i) for i, var in enumerate(eqn.outvars)})
        if effect := not bodies and refs.effect(eqn):
            node = self._with_effect(replace(node, effect=effect), eqn, printed, scope)
        self._nodes.append(node)

    def _with_effect(self, node: Node, eqn: Any, printed: str, scope: _Scope) -> Node:
        if node.effect == "create":
            # Forward mode makes each Ref twice, from one call.
            call = id(eqn.source_info.traceback) if user_frames(eqn) else tuple(scopes(eqn))
            is_tangent = self._made.setdefault(call, eqn) is not eqn
            prefix = "tangent " * (is_tangent and not node.backward)
            name = self._names.unique((), prefix + (refs.created_name(eqn) or "ref"))
            scope.env[eqn.outvars[0]] = refs.Order(name, node.id)
            return replace(node, ref=name)
        used = [each for each in scope.operands(eqn.invars) if isinstance(each, refs.Order)]
        is_ordered = any(map(hooks.ordered_effects.contains, eqn.effects))
        orders = dict.fromkeys([*used, *[self._in_order] * is_ordered])
        after = (each for order in orders for each in order.use(node.id, node.effect != "read"))
        node = replace(node, after=tuple(dict.fromkeys(after)))
        if not used:
            return node
        if eqn.primitive.name == "swap" and eqn.outvars[0] not in scope.used:
            node = replace(node, name="", outputs=())  # a `set` is a swap whose result is dropped
        details = tuple(detail for detail in node.details if not detail[0].endswith("tree"))
        name = ", ".join(order.name for order in used)
        return replace(node, ref=name, index=refs.index(eqn, printed, scope.names), details=details)

    def _call(
        self, eqn: Any, bodies: list[Any], operands: list[Operand], scope: _Scope
    ) -> list[Operand]:
        """Read an equation's bodies, and return the operands of the equation's own node."""
        is_cond = eqn.primitive.name == "cond"
        taken = operands[:1] * is_cond
        orders = [self._in_order, *(each for each in operands if isinstance(each, refs.Order))]
        with refs.alternatives(orders * is_cond) as next_branch:
            for part, body, span in bodies:
                inner = _Scope((*scope.group, *part), scope.path, scope.backward)
                inner.runs, inner.bounded = scope.runs * costs.is_run(eqn, body), scope.bounded
                inner.pieces, inner.function = scope.pieces, scope.function
                taken += self._enter(eqn, body, [operands[at] for at in span], inner)
                next_branch()
        return taken

    def _enter(self, eqn: Any, body: Any, operands: list[Operand], scope: _Scope) -> list[Operand]:
        aligned = len(operands) == len(body.invars)
        names = refs.argument_names(eqn, body)
        # A Pallas kernel's first Refs are blocks of its operands.
        grid = eqn.params["grid_mapping"] if eqn.primitive.name == "pallas_call" else None
        fed = aligned or (grid and not grid.num_dynamic_grid_bounds)
        for index, var in enumerate(body.invars):
            operand = operands[index] if fed and index < len(operands) else None
            if names[index].startswith("argument ") and isinstance(operand, Edge):
                names[index] = self._labels.get(operand.node, names[index])
            if refs.is_ref(var):
                if not isinstance(operand, refs.Order):
                    operand = self._entry("argument", names[index], var, [operand], scope)
            elif eqn.primitive.name in _LOOPS or not aligned:  # not the operand itself, but a slice
                operand = self._entry("argument", names[index], var, [operand], scope)
            scope.env[var] = operand
        results = self._body(body, scope)
        # What the body leaves in Refs of its own is its result.
        own = [scope.env[var] for var in body.invars if refs.is_ref(var)]
        for order in own:
            if isinstance(order, refs.Order) and order not in operands and order.has_changed:
                results += [Edge(node, 0) for node in order.writes]
        return results + ([] if fed else operands)


def _edges(operands: list[Operand]) -> tuple[Edge, ...]:
    return tuple(dict.fromkeys(each for each in operands if isinstance(each, Edge)))


def _repeats(operands: list[Operand]) -> tuple[tuple[str, str], ...]:
    """Describe repeated operands. A node lists each input once, so `x * x` gets "1, 1"."""
    numbers: dict[Edge, int] = {}
    order = [numbers.setdefault(e, len(numbers) + 1) for e in operands if isinstance(e, Edge)]
    return (("order of inputs", ", ".join(map(str, order))),) if len(order) > len(numbers) else ()


def _bodies(eqn: Any) -> Iterator[tuple[tuple[str, ...], Any, Sequence[int]]]:
    """Yield each nested jaxpr, with its subgroup and the positions of the operands it takes."""
    params, name, every = eqn.params, eqn.primitive.name, range(len(eqn.invars))
    if name == "cond":
        for index, branch in enumerate(params["branches"]):
            yield (f"branch {index}",), branch.jaxpr, every[1:]
    elif name == "while":
        own = params["cond_nconsts"]
        carry = every[own + params["body_nconsts"] :]
        yield ("condition",), params["cond_jaxpr"].jaxpr, [*every[:own], *carry]
        yield ("body",), params["body_jaxpr"].jaxpr, every[own:]
    elif not name.startswith("scatter"):  # a scatter's body only repeats its name
        bodies = bodies_of(eqn)
        for index, body in enumerate(bodies):
            yield (f"part {index}",) * (len(bodies) > 1), body, every


def _function_name(eqn: Any) -> str:
    return str(eqn.params.get("name") or bodies_of(eqn)[0].debug_info.func_name)


def _details(eqn: Any) -> tuple[tuple[str, str], ...]:
    literal, has_bodies = hooks.Literal, bodies_of(eqn)
    operands = enumerate(eqn.invars)
    details = [(f"operand {at}", str(a.val)) for at, a in operands if isinstance(a, literal)]
    for key, value in eqn.params.items():
        if value is None or (has_bodies and any(hooks.jaxprs_in_params({key: value}))):
            continue
        if " at 0x" not in (shown := str(value)):
            details.append((key, shown[:200]))
    return tuple(details)


def _value(aval: Any) -> Value:
    shape = tuple(d if isinstance(d, int) else str(d) for d in getattr(aval, "shape", ()))
    return Value(shape, _dtype_name(getattr(aval, "dtype", type(aval).__name__)))


_dtype_name = functools.lru_cache(maxsize=64)(str)  # NumPy spells it out anew each time
