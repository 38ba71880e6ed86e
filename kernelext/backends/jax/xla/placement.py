"""This module records where a sharded program's arrays lie, and writes a sharding as text."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax
from jax import set_mesh  # bound here, as `jax.set_mesh` is replaced while a cell is staged


@dataclass(frozen=True)
class Placement:
    mesh: Any  # the first that the program uses; abstract if it names no devices
    context: Any  # the mesh of `jax.set_mesh` or `use_abstract_mesh`, or None
    inputs: tuple[Any, ...]  # a sharding for each, or None where the compiler is free

    @property
    def devices(self) -> tuple[Any, ...]:
        return tuple(self.mesh.devices.flat) if isinstance(self.mesh, jax.sharding.Mesh) else ()

    def examples(self, avals: list[Any]) -> list[Any]:
        """Return the inputs' types with their shardings, since a type alone loses Auto axes."""
        return [_example(aval, given) for aval, given in zip(avals, self.inputs, strict=True)]


def entered(placement: Placement | None) -> contextlib.AbstractContextManager[Any]:
    """Set the mesh that the program was traced under, if any, for the length of a `with` block."""
    if placement is None or (mesh := placement.context) is None:
        return contextlib.nullcontext()
    is_concrete = isinstance(mesh, jax.sharding.Mesh)
    return (set_mesh if is_concrete else jax.sharding.use_abstract_mesh)(mesh)


def _example(aval: Any, sharding: Any) -> Any:
    if sharding is None:
        return aval
    is_ref = isinstance(aval, jax.ref.AbstractRef)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type, is_ref=is_ref
    )


def spelled(spec: Any, rank: int) -> str:
    """Write a spec with an entry for each axis, so equal ones read alike: `P('data', None)`."""
    parts = [*spec.partitions, *[None] * rank][:rank]
    extras = {"unreduced": spec.unreduced, "reduced": spec.reduced}
    words = ["?" if part is jax.P.UNCONSTRAINED else repr(part) for part in parts]
    words += [f"{key}={{{repr(sorted(axes))[1:-1]}}}" for key, axes in extras.items() if axes]
    return f"P({', '.join(words)})"
