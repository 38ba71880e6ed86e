"""Applies `--grad`, `--jvp` and `--vmap` to a staged cell."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kernelext.cell.reach import Found, Reach
from kernelext.errors import UsageError
from kernelext.frontends.jax import sparse
from kernelext.frontends.jax.staging import Staged, restage
from kernelext.frontends.request import Request

Function = Callable[..., list[Found]]
Axes = list[dict[int, int]]  # for each transformation, by the id of an array


def examples(reach: Reach, request: Request) -> tuple[Axes, list[tuple[Found, Any]]]:
    """The mapped axes, and the type of the one element that the cell sees of each such input."""
    arrays = [*reach.arrays["jax"].values(), *reach.arrays["numpy"].values()]
    sparse.drop_mapped_axes(reach, request)
    levels = request.mapped(arrays)
    types: dict[int, Any] = {}
    for axes in reversed(levels):
        for _, value in arrays:
            if id(value) in axes:
                whole = types.get(id(value)) or jax.typeof(value)
                types[id(value)] = _without_axis(whole, axes[id(value)])
    return levels, [(f, types[id(f.value)]) for f in arrays if id(f.value) in types]


def _without_axis(aval: Any, axis: int) -> Any:
    if isinstance(aval, jax.ref.AbstractRef):
        return aval.update(inner_aval=_without_axis(aval.inner_aval, axis))
    return jax.core.ShapedArray(aval.shape[:axis] + aval.shape[axis + 1 :], aval.dtype)


def apply(staged: Staged, request: Request, levels: Axes, with_outputs: bool) -> Staged:
    """`with_outputs` keeps the outputs that the last `--grad` differentiates."""
    labels: list[str] = []

    def function(*arrays: Any) -> list[Found]:
        outputs = jax.core.eval_jaxpr(staged.jaxpr, staged.consts, *arrays)
        return list(map(Found, staged.outputs, outputs))

    transformed: Function = function
    for transform, axes in zip(request.transforms, levels, strict=True):
        if transform.kind == "vmap":
            in_axes = [axes.get(id(found.value)) for found in staged.inputs]
            if in_axes == [None] * len(in_axes):
                raise UsageError(f"--vmap: the cell doesn't use `{transform.axes[0][0]}`.")
            transformed = _vmap(transformed, in_axes)
        elif transform.kind == "jvp":
            transformed = _jvp(transformed, _chosen(staged, request, "--jvp"))
        else:
            keep = with_outputs and transform is request.transforms[-1]
            transformed = _grad(transformed, _chosen(staged, request, "--grad"), keep)
    return restage(_unlabelled(transformed, labels), staged.inputs, labels)


def _is_floating(value: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.floating))


def _is_ref(value: Any) -> bool:
    return isinstance(jax.typeof(value), jax.ref.AbstractRef)


def _chosen(staged: Staged, request: Request, flag: str) -> dict[int, str]:
    """The label of each input to differentiate for, by its position."""
    floating = [found for found in staged.inputs if _is_floating(found.value)]
    wanted = {id(found) for found in (request.chosen(floating) if request.wrt else floating)}
    if not wanted:
        raise UsageError(f"{flag} needs a floating-point input, and this cell reads none.")
    return {at: found.label for at, found in enumerate(staged.inputs) if id(found) in wanted}


def _unlabelled(function: Function, labels: list[str]) -> Callable[..., list[Any]]:
    """A transformation takes only arrays, so the labels come out by the side."""

    def values(*arrays: Any) -> list[Any]:
        outputs = function(*arrays)
        labels[:] = [found.label for found in outputs]
        return [found.value for found in outputs]

    return values


def _of_some(function: Function, arrays: Sequence[Any], chosen: dict[int, str]) -> Function:
    return lambda *some: function(
        *(dict(enumerate(arrays)) | dict(zip(chosen, some, strict=True))).values()
    )


def _vmap(function: Function, in_axes: list[int | None]) -> Function:
    def mapped(*arrays: Any) -> list[Found]:
        labels: list[str] = []
        outputs = jax.vmap(_unlabelled(function, labels), tuple(in_axes))(*arrays)
        return list(map(Found, labels, outputs))

    return mapped


def _named(name: str, value: Any, number: int) -> Any:
    """A tangent for the value, full of that number. A Ref's is a Ref."""
    with jax.named_scope(name):
        filled = jnp.full(value.shape, number, value.dtype)
        return jax.new_ref(filled) if _is_ref(value) else filled


def _jvp(function: Function, chosen: dict[int, str]) -> Function:
    def pushed(*arrays: Any) -> list[Found]:
        labels: list[str] = []
        primals = [arrays[at] for at in chosen]
        ones = [_named(f"tangent {label}", arrays[at], 1) for at, label in chosen.items()]
        inner = _unlabelled(_of_some(function, arrays, chosen), labels)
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
        inner = _unlabelled(_of_some(function, arrays, chosen), labels)

        def total(*some: Any) -> Any:
            outputs = inner(*some)
            if not (
                sums := [jnp.sum(o) if jnp.ndim(o) else o for o in filter(_is_floating, outputs)]
            ):
                raise UsageError("--grad needs a floating-point output, and this cell has none.")
            return sum(sums[1:], sums[0]), outputs if with_outputs else []

        value, pull, outputs = jax.vjp(total, *(arrays[at] for at in chosen), has_aux=True)
        one = jax.dtypes.result_type(value).type(1)
        sums = {
            at: _named(f"grad {label}", arrays[at], 0)
            for at, label in chosen.items()
            if _is_ref(arrays[at])
        }
        if sums:
            pull = pull.with_refs(*(sums.get(at, jax.ad.GradValue()) for at in chosen))
        gradients = (
            Found(f"grad {label}", jax.freeze(sums[at]) if at in sums else gradient)
            for (at, label), gradient in zip(chosen.items(), pull(one), strict=True)
        )
        return [*map(Found, labels, outputs), *gradients]

    return pulled
