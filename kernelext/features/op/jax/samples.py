"""This module finds a call of a primitive by tracing candidates on shapes. Nothing is executed."""

import ast
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from kernelext.features.op.jax import hints, registry
from kernelext.features.op.search import likeliest_first

_MOST_TRIES = 150


@dataclass(frozen=True)
class Sample:
    call: str  # statements, of which the last is an expression
    given: Mapping[str, Any] = field(default_factory=dict)  # the notebook's primitive, by name

    @functools.cached_property
    def _names(self) -> set[str]:
        """Return the names that the call reads, also through the values derived for it."""
        names: set[str] = set()
        pending = [self.call]
        while pending:
            found = _free_names(ast.parse(pending.pop())) - names
            names |= found
            pending += [hints.DERIVED[name] for name in found if name in hints.DERIVED]
        return names - self.given.keys()

    @property
    def inputs(self) -> list[str]:
        return [name for name in hints.INPUTS if name in self._names]

    @property
    def code(self) -> str:
        """Return code that runs as it stands, given `jax`, `jnp`, `lax` and `sparse`."""
        return "\n".join([*(f"{n} = {hints.INPUTS[n][0]}" for n in self.inputs), *self._lines])

    @property
    def _lines(self) -> list[str]:
        derived = [f"{n} = {code}" for n, code in hints.DERIVED.items() if n in self._names]
        return [*derived, *self.call.split("\n")]

    @property
    def shapes(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(*hints.INPUTS[name][1:]) for name in self.inputs]

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"jax": jax, "jnp": jnp, "lax": jax.lax, **self.given}
        if "sparse" in self._names:
            scope["sparse"] = importlib.import_module(registry.SPARSE)
        *statements, value = self._lines
        body = "".join(f"\n {line}" for line in [*statements, f"return {value}"])
        exec(f"def sample({', '.join(self.inputs)}):{body}", scope)
        return scope["sample"]


def _free_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Lambda):
        return _free_names(node.body) - {argument.arg for argument in node.args.args}
    return {name for child in ast.iter_child_nodes(node) for name in _free_names(child)}


def find(primitive: Any, variable: str) -> Sample | None:
    """Return a call that binds the primitive. `variable` names one that isn't JAX's own."""
    for sample in itertools.islice(_candidates(primitive, variable), _MOST_TRIES):
        try:
            jaxpr = jax.make_jaxpr(sample.function())(*sample.shapes).jaxpr
        except Exception:  # JAX rejects these arguments, so try the next
            continue
        if any(eqn.primitive is primitive for eqn in registry.equations(jaxpr)):
            return sample
    return None


def _candidates(primitive: Any, variable: str) -> Iterator[Sample]:
    defined = registry.definition(primitive)
    if defined and primitive.name in hints.CALLS:
        yield Sample(hints.CALLS[primitive.name])
    for name, function in registry.wrappers(primitive):
        yield from map(Sample, _calls(name, function))
    if defined and defined[0] not in registry.PUBLIC:
        return  # an internal primitive may accept operands that mean nothing
    given = {} if defined else {variable: primitive}
    variable = f"{registry.PUBLIC[defined[0]]}.{defined[1]}" if defined else variable
    for count in _operand_counts(primitive):
        for arrays in hints.ARRAYS[:2]:
            yield Sample(f"{variable}.bind({', '.join(arrays[:count])})", given)


def _operand_counts(primitive: Any) -> list[int]:
    """Return counts to try, the implementation's first: an abstract rule may take any number."""
    implementation = vars(primitive).get("impl")
    known = [implementation.__code__.co_argcount] if inspect.isfunction(implementation) else []
    return list(dict.fromkeys([*filter(None, known), 1, 2, 3]))


def _calls(name: str, function: Any) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_KEYWORD]
    families = []
    for arrays in hints.ARRAYS:
        unused = itertools.cycle(arrays)
        family = [hints.PARAMETERS.get(p.name) or [next(unused)] for p in required]
        if any(parameter.name in ("lhs", "ref") for parameter in required):  # those take `x`
            family = [["y"] if choices == ["x"] else choices for choices in family]
        families.append(family)
    for values in likeliest_first(families):
        given = zip(required, values, strict=True)
        arguments = (f"{p.name}={v}" if p.kind is p.KEYWORD_ONLY else v for p, v in given)
        call = f"{name}({', '.join(arguments)})"
        yield f"spmd(lambda x: {call})(x)" if "'d'" in values else call
