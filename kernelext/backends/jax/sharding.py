"""This module finds out whether a staged cell spans several devices, and how its arrays lie."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import all_equations, variables
from kernelext.backends.jax.xla.placement import Placement, spelled
from kernelext.cell.reach import Found
from kernelext.model import Stage
from kernelext.support.errors import UsageError


def of_array(value: Any) -> Any:
    """Return the sharding of an array or a type if that is over a mesh, and otherwise None."""
    sharding = getattr(value, "sharding", None)
    is_named = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty
    return sharding if is_named else None


def context() -> Any:
    """Return the mesh that the notebook has set, or None."""
    meshes = (hooks.get_concrete_mesh(), jax.sharding.get_abstract_mesh())
    return next((mesh for mesh in meshes if not mesh.empty), None)


@contextlib.contextmanager
def watching_set_mesh() -> Iterator[list[Any]]:
    """Let a traced cell use `with jax.set_mesh(mesh)`, which JAX forbids under a trace.

    The cell's block gets only the mesh's axes. The yielded list collects the meshes, and the whole
    program is compiled for the first.
    """
    entered: list[Any] = []
    called = []

    @contextlib.contextmanager
    def block(mesh: Any) -> Iterator[None]:
        entered.append(mesh)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            yield

    def set_mesh(mesh: Any) -> Any:
        called.append(mesh)
        return block(mesh)

    with hooks.STAGING.replacing({"set_mesh": set_mesh, "sharding_set_mesh": set_mesh}):
        try:
            yield entered
        finally:  # this also replaces any error that the missing mesh led to
            if len(called) > len(entered):
                raise UsageError(
                    "A traced cell can't set the notebook's mesh. "
                    "Write `with jax.set_mesh(mesh):`, or set it in an earlier cell."
                )


def placement(jaxpr: Any, inputs: Sequence[Found], context: Any) -> Placement | None:
    """Return where the program's arrays lie, or None if it is on one device with no mesh."""
    asked = {var: each for _, var, each in in_shardings(jaxpr) if _is_auto(each)}
    pairs = zip(jaxpr.invars, inputs, strict=True)
    given = tuple(of_array(found.value) or asked.get(var) for var, found in pairs)
    meshes = [*(each.mesh for each in given if each), *filter(None, [context]), *_meshes(jaxpr)]
    concrete = [mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)]
    if not concrete and all(mesh.size == 1 for mesh in meshes):
        return None
    return Placement((concrete or meshes)[0], context, given)


def in_shardings(jaxpr: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each call of a jitted function, with a variable and the sharding it asks that for."""
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jit"):
        for atom, asked in zip(eqn.invars, eqn.params["in_shardings"], strict=True):
            if isinstance(asked, jax.NamedSharding) and variables([atom]):
                yield eqn, atom, asked


def _is_auto(sharding: Any) -> bool:
    """Say whether an input can be given this sharding without a change to its type."""
    return isinstance(sharding.mesh, jax.sharding.Mesh) and sharding.mesh.are_all_axes_auto


def _meshes(jaxpr: Any) -> Iterator[Any]:
    for eqn in all_equations(jaxpr):
        for value in eqn.params.values():
            for each in value if type(value) is tuple else [value]:
                mesh = each.mesh if isinstance(each, jax.NamedSharding) else each
                is_mesh = isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)
                if is_mesh and not mesh.empty:
                    yield mesh


def ignored_puts(eqn: Any) -> dict[int, Any]:
    """Return, by operand, the Auto shardings that a `device_put` asks for and jax.jit ignores."""
    asked = eqn.params["devices"] if eqn.primitive.name == "device_put" else ()
    return {
        at: each
        for at, each in enumerate(asked)
        if isinstance(each, jax.NamedSharding) and each.mesh.are_all_axes_auto and any(each.spec)
    }


def with_puts_honoured(jaxpr: Any) -> Any:
    """Add a constraint after each ignored `device_put`, so that it shards as in a plain cell."""
    eqns = []
    for eqn in jaxpr.eqns:
        outvars, constraints = list(eqn.outvars), []
        for at, asked in ignored_puts(eqn).items():
            put = outvars[at] = hooks.Var(eqn.outvars[at].aval)
            constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=asked)
            (constraint,) = jax.make_jaxpr(constrain)(put.aval).eqns
            constraints.append(constraint.replace(invars=[put], outvars=[eqn.outvars[at]]))
        eqns += [eqn.replace(outvars=outvars), *constraints]
    return jaxpr.replace(eqns=eqns)


def of_type(aval: Any) -> str | None:
    """Return the sharding in a type as text. Only Explicit axes are part of a type."""
    sharding = of_array(aval)
    if sharding and jax.sharding.AxisType.Explicit in sharding.mesh.axis_types:
        return spelled(sharding.spec, aval.ndim)
    return None


def of_equation(eqn: Any) -> str | None:
    """Return the sharding of an equation's first output as text, if the jaxpr has it."""
    if not eqn.outvars:
        return None
    aval, name = eqn.outvars[0].aval, eqn.primitive.name
    if name == "shard_map":
        return spelled(eqn.params["out_specs"][0], aval.ndim)
    key = {"sharding_constraint": "sharding", "jit": "out_shardings"}.get(name)
    asked = eqn.params.get(key)
    asked = asked[0] if type(asked) is tuple else asked
    return spelled(asked.spec, aval.ndim) if isinstance(asked, jax.NamedSharding) else of_type(aval)


def on_terminals(stage: Stage, inputs: Sequence[Found], placement: Placement) -> Stage:
    """Give each input its array's sharding, Auto axes included, and each output its source's."""
    pairs = zip(inputs, placement.inputs, strict=True)
    given = {found.label: spelled(each.spec, found.value.ndim) for found, each in pairs if each}
    known = {node.id: node.sharding for node in stage.nodes}
    terminals = []
    for node in stage.terminals:
        sharding = node.sharding
        if node.op == "input":
            sharding = known[node.id] = given.get(node.name, sharding)
        elif node.op == "output" and node.inputs and node.inputs[0].output == 0:
            sharding = sharding or known.get(node.inputs[0].node)
        terminals.append(dataclasses.replace(node, sharding=sharding))
    return dataclasses.replace(stage, terminals=tuple(terminals))
