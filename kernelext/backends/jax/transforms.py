"""This module applies `--grad`, `--jvp` and `--vmap` to a staged cell."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from kernelext.backends.jax import sharding, sparse
from kernelext.backends.jax.jaxprs import bodies_of, is_floating, of_some
from kernelext.backends.jax.staging import Staged, restage
from kernelext.backends.jax.symbols import Symbols
from kernelext.backends.jax.xla.placement import entered
from kernelext.backends.jax.xla.program import frozen_inputs
from kernelext.cell.reach import Found, Reach
from kernelext.cell.request import Request
from kernelext.support.errors import UsageError

Function = Callable[..., list[Found]]
Axes = list[dict[int, int]]  # for each transformation, the mapped axis by the id of an array


def arrays_of(reach: Reach) -> list[Found]:
    return [*reach.arrays["jax"].values(), *reach.arrays["numpy"].values()]


def examples(
    reach: Reach, request: Request, symbols: Symbols
) -> tuple[Axes, list[tuple[Found, Any]]]:
    """Return the mapped axes and, for each mapped or symbolic input, the type the cell sees."""
    arrays = arrays_of(reach)
    sparse.drop_mapped_axes(reach, request)
    levels = request.mapped(arrays)
    types = dict(symbols.types)
    for axes in reversed(levels):
        for _, value in arrays:
            if id(value) in axes:
                whole = types.get(id(value)) or jax.typeof(value)
                types[id(value)] = _without_axis(whole, axes[id(value)])
    return levels, [(f, types[id(f.value)]) for f in arrays if id(f.value) in types]


def _without_axis(aval: Any, axis: int) -> Any:
    if isinstance(aval, jax.ref.AbstractRef):
        return aval.update(inner_aval=_without_axis(aval.inner_aval, axis))
    shape, spec = ((*each[:axis], *each[axis + 1 :]) for each in (aval.shape, aval.sharding.spec))
    sharding = aval.sharding.update(spec=jax.P(*spec))
    return jax.core.ShapedArray(shape, aval.dtype, aval.weak_type, sharding=sharding)


def apply(
    staged: Staged, request: Request, levels: Axes, symbols: Symbols, with_outputs: bool
) -> Staged:
    """Transform the cell. `with_outputs` keeps the outputs that a last `--grad` differentiates."""
    derivative = next((each.kind for each in request.transforms if each.kind != "vmap"), None)
    chosen = _chosen(staged, request, f"--{derivative}") if derivative else {}
    # JAX differentiates through any use of a Ref only if the function makes the Ref itself.
    made = {at for at in chosen if isinstance(staged.inputs[at].value, jax.Ref)}
    frozen = frozen_inputs(staged.jaxpr)
    labels: list[str] = []

    def function(*arrays: Any) -> list[Found]:
        inputs = list(arrays)
        for at in sorted(made):
            with jax.named_scope(chosen[at]):
                inputs[at] = jax.new_ref(arrays[at])
        outputs = staged.evaluate(*inputs)
        for at in sorted(made - frozen):
            with jax.named_scope(chosen[at]):
                jax.freeze(inputs[at])
        return list(map(Found, staged.outputs, outputs))

    transformed: Function = function
    for transform, axes in zip(request.transforms, levels, strict=True):
        if transform.kind == "vmap":
            in_axes = [axes.get(id(found.value)) for found in staged.inputs]
            if in_axes == [None] * len(in_axes):
                raise UsageError(f"--vmap: the cell doesn't use `{transform.axes[0][0]}`.")
            transformed = _vmap(transformed, in_axes)
        elif transform.kind == "jvp":
            transformed = _jvp(transformed, chosen)
        else:
            keep = with_outputs and transform is request.transforms[-1]
            transformed = _grad(transformed, chosen, keep)
    inputs = staged.reading(made)
    with entered(staged.placement):
        return restage(staged, _unlabelled(transformed, labels), inputs, labels, symbols.types)


def without_forward_rule(jaxpr: Any) -> Iterator[Any]:
    """Yield what a `custom_vjp` leaves under `--jvp`. JAX refuses it only when run or lowered."""
    for eqn in jaxpr.eqns:
        inner = (without_forward_rule(body) for body in bodies_of(eqn))
        if eqn.primitive.name == "custom_lin" or any(map(list, inner)):
            yield eqn


def _is_floating(value: Any) -> bool:
    return is_floating(jax.typeof(value))


def _chosen(staged: Staged, request: Request, flag: str) -> dict[int, str]:
    """Return the label of each input to differentiate for, by its position."""
    floating = [found for found in staged.inputs if _is_floating(found.value)]
    wanted = {id(found) for found in (request.chosen(floating) if request.wrt else floating)}
    if not wanted:
        raise UsageError(f"{flag} needs a floating-point input, and this cell reads none.")
    return {at: found.label for at, found in enumerate(staged.inputs) if id(found) in wanted}


def _unlabelled(function: Function, labels: list[str]) -> Callable[..., list[Any]]:
    """Make the function return bare arrays, as a transformation needs, and fill in `labels`."""

    def values(*arrays: Any) -> list[Any]:
        outputs = function(*arrays)
        labels[:] = [found.label for found in outputs]
        return [found.value for found in outputs]

    return values


def _vmap(function: Function, in_axes: list[int | None]) -> Function:
    def mapped(*arrays: Any) -> list[Found]:
        labels: list[str] = []
        outputs = jax.vmap(_unlabelled(function, labels), tuple(in_axes))(*arrays)
        return list(map(Found, labels, outputs))

    return mapped


def _ones(label: str, value: Any) -> Any:
    with jax.named_scope(f"tangent {label}"):
        if not sharding.of_type(aval := jax.typeof(value)):
            return jnp.ones(value.shape, value.dtype)
        with jax.sharding.use_abstract_mesh(aval.sharding.mesh):  # else JAX drops `out_sharding`
            return jnp.ones(value.shape, value.dtype, out_sharding=aval.sharding)


def _jvp(function: Function, chosen: dict[int, str]) -> Function:
    def pushed(*arrays: Any) -> list[Found]:
        labels: list[str] = []
        primals = [arrays[at] for at in chosen]
        ones = [_ones(label, arrays[at]) for at, label in chosen.items()]
        inner = _unlabelled(of_some(function, arrays, chosen), labels)
        outputs, tangents = jax.jvp(inner, primals, ones)
        pairs = zip(labels, tangents, strict=True)
        found = [Found(f"tangent {label}", t) for label, t in pairs if _is_floating(t)]
        if not found:
            raise UsageError("--jvp needs a floating-point output, and this cell has none.")
        return [*map(Found, labels, outputs), *found]

    return pushed


def _grad(function: Function, chosen: dict[int, str], with_outputs: bool) -> Function:
    def pulled(*arrays: Any) -> list[Found]:
        labels: list[str] = []
        inner = _unlabelled(of_some(function, arrays, chosen), labels)

        def total(*some: Any) -> Any:
            outputs = inner(*some)
            sums = [jnp.sum(o) if jnp.ndim(o) else o for o in filter(_is_floating, outputs)]
            if not sums:
                raise UsageError("--grad needs a floating-point output, and this cell has none.")
            return sum(sums[1:], sums[0]), outputs if with_outputs else []

        value, pull, outputs = jax.vjp(total, *(arrays[at] for at in chosen), has_aux=True)
        one = jax.dtypes.result_type(value).type(1)
        gradients = map(Found, (f"grad {label}" for label in chosen.values()), pull(one))
        return [*map(Found, labels, outputs), *gradients]

    return pulled
