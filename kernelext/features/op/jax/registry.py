"""This module finds JAX's primitives, and reads its tables of their rules."""

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import bodies_of
from kernelext.features.op import installed, source
from kernelext.model.op import Rule

Primitive: Any = type(jax.lax.sin_p)
SPARSE = "jax.experimental.sparse"
# Where public functions live, and what a sample call names each module.
PUBLIC = {
    "jax.lax": "lax",
    "jax.lax.linalg": "lax.linalg",
    "jax.ref": "jax.ref",
    SPARSE: "sparse",
    "jax": "jax",
}


def primitives(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return every primitive by name. On a clash the notebook's latest wins, then a public one."""
    tables = (hooks._lowerings, hooks.primitive_jvps, *hooks._platform_specific_lowerings.values())
    registered = [primitive for table in tables for primitive in list(table)]
    defined = _definitions(len(sys.modules))
    public = [primitive for primitive, (module, _) in defined.items() if module in PUBLIC]
    own = [value for value in namespace.values() if issubclass(type(value), Primitive)]
    return {primitive.name: primitive for primitive in (*defined, *registered, *public, *own)}


def find(name: str, namespace: Mapping[str, Any]) -> Any:
    """Find a primitive by its name (`scatter-add`) or variable (`scatter_add`, `scatter_add_p`)."""
    variable = f"{name.removesuffix('_p')}_p"
    if variable[:-2] in installed.sparse_primitives():
        importlib.import_module(SPARSE)
    if found := primitives(namespace).get(name):
        return found
    importlib.import_module("jax.extend.core.primitives")
    modules = (vars(sys.modules[module]) for module in _modules())
    return next((m[variable] for m in modules if isinstance(m.get(variable), Primitive)), None)


def definition(primitive: Any) -> tuple[str, str] | None:
    """Return the JAX module that holds a primitive and its variable, or None if it isn't JAX's."""
    return _definitions(len(sys.modules)).get(primitive)


def _modules() -> tuple[str, ...]:
    names = [name for name, module in list(sys.modules.items()) if module and name[:4] == "jax."]
    return tuple(sorted(names, key=lambda name: (name not in PUBLIC, "._src" in name)))


@functools.lru_cache(maxsize=1)
def _definitions(_module_count: int) -> dict[Any, tuple[str, str]]:
    defined: dict[Any, tuple[str, str]] = {}
    for module in _modules():
        for variable, value in list(vars(sys.modules[module]).items()):
            if issubclass(type(value), Primitive):
                defined.setdefault(value, (module, variable))
    return defined


def wrappers(primitive: Any) -> Iterator[tuple[str, Any]]:
    """Yield the public functions named after a primitive, each with the code that reaches it."""
    if not (found := definition(primitive)):
        return
    stem = primitive.name.replace("-", "_")
    for name in dict.fromkeys((stem, found[1].removesuffix("_p"), f"bitwise_{stem}")):
        for module, alias in PUBLIC.items():
            function = vars(sys.modules[module]).get(name) if module in sys.modules else None
            if callable(function) and not isinstance(function, type):
                yield f"{alias}.{name}", function


def documentation(primitive: Any) -> tuple[str, str]:
    functions = list(wrappers(primitive))
    if not definition(primitive):
        implementation = vars(primitive).get("impl")
        functions = [(f.__name__, f) for f in source.functions(implementation)][:1]
    return source.borrowed_doc(functions)


def registered(primitive: Any) -> dict[str, Any]:
    """Return the primitive's rules by title. A common kind of rule that it lacks is None."""
    evaluation = vars(primitive).get("abstract_eval")
    if evaluation is None and type(primitive).abstract_eval is not Primitive.abstract_eval:
        evaluation = primitive.abstract_eval
    transpose = hooks.fancy_transposes.get(primitive) or hooks.primitive_transposes.get(primitive)
    general = hooks._lowerings.get(primitive)
    rare = {"linearization": hooks.primitive_linearizations, "discharge": hooks._discharge_rules}
    platforms = sorted(hooks._platform_specific_lowerings.items())
    return {
        "abstract evaluation": evaluation,
        "JVP": hooks.primitive_jvps.get(primitive),
        "transpose": transpose,
        "batching": hooks.fancy_primitive_batchers.get(primitive),
        **{title: table[primitive] for title, table in rare.items() if primitive in table},
        "lowering": general and general.rule,
        **{f"lowering for {name}": t[primitive].rule for name, t in platforms if primitive in t},
    }


def rules(primitive: Any) -> dict[str, Rule]:
    found = registered(primitive)
    special = ", ".join(title.split()[-1] for title in found if title.startswith("lowering for"))
    overrides = type(primitive).bind_with_trace is not Primitive.bind_with_trace
    rules = {}
    for title, rule in found.items():
        missing, note = f"{primitive.name} has no {title} rule.", ""
        if title == "lowering" and special:
            missing = f"{primitive.name} can be lowered only for {special}."
            note = f"For every platform but {special}."
        elif title == "lowering" and "discharge" in found:
            missing += " Its discharge rule replaces it with pure operations first."
        elif overrides and title != "lowering":
            missing += " Its class may handle that itself: it overrides how it is bound."
        elif title == "transpose":
            missing += " Reverse mode needs one only if a JVP rule applies it to a tangent."
        rules[title] = source.rule(title, rule, missing, note)
    return rules


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations at every depth, with a body's before the equation that holds it."""
    for eqn in jaxpr.eqns:
        for body in bodies_of(eqn):
            yield from equations(body)
        yield eqn
