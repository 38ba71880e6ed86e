"""This module makes one call's stages: its jaxpr, that under each transformation, and StableHLO."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from kernelext.backends.jax.jaxprs import is_floating, of_some
from kernelext.features.op.jax.samples import Sample
from kernelext.model import Stage
from kernelext.support.errors import Unavailable, first_line

Function = Callable[..., Any]
BATCH = 3
NAMES = ("jaxpr", "jvp", "vjp", "vmap", "stablehlo")


def captions(platform: str) -> dict[str, str]:
    return {
        "jaxpr": "The call, traced.",
        "jvp": "Forward mode: the inputs, then a tangent for each floating one.",
        "vjp": "Reverse mode: the inputs, then a cotangent for each floating output.",
        "vmap": f"Mapped over a new leading axis of {BATCH} on every input.",
        "stablehlo": f"Lowered for {platform}.",
    }


def compute(name: str, function: Function, shapes: Sequence[Any], platform: str) -> Stage:
    try:
        if name == "stablehlo":
            traced = jax.jit(function).trace(*shapes)
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            return Stage(name, "mlir", text.rstrip(), {})
        if name != "jaxpr":
            function, shapes = _TRANSFORMS[name](function, shapes)
        jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"JAX has no {name} of this call. {first_line(error)}") from error
    return printed(name, jaxpr)


def printed(name: str, jaxpr: Any) -> Stage:
    text = str(jaxpr.pretty_print(use_color=False, width=100))
    if "\n" not in text and len(jaxpr.eqns) > 1:  # an equation to a line
        text = str(jaxpr.pretty_print(use_color=False, width=len(text) - 1))
    return Stage(name, "jaxpr", re.sub(r" at 0x[0-9a-f]+", "", text), {})


def lower_sample(call: str, x64: bool) -> Stage:
    """Lower a sample in the helper process, for a notebook that hasn't started JAX's back ends."""
    sample = Sample(call)
    with jax.enable_x64(x64):
        return compute("stablehlo", sample.function(), sample.shapes, "cpu")


def _differentiable(function: Function, shapes: Sequence[Any]) -> tuple[list[int], Function]:
    """Return the floating inputs' positions, and a function of all inputs and then just those."""
    floating = [at for at, shape in enumerate(shapes) if is_floating(shape)]
    if not floating:
        raise Unavailable("This call has no floating-point input, so it has no derivative.")

    def partial(inputs: Sequence[Any], *varied: Any) -> list[Any]:
        outputs = of_some(function, inputs, floating)(*varied)
        if not (kept := list(filter(is_floating, jax.tree.leaves(outputs)))):
            raise Unavailable("This call has no floating-point output, so it has no derivative.")
        return kept

    return floating, partial


def _jvp(function: Function, shapes: Sequence[Any]) -> tuple[Function, Sequence[Any]]:
    floating, partial = _differentiable(function, shapes)

    def jvp(inputs: Sequence[Any], tangents: list[Any]) -> Any:
        return jax.jvp(lambda *x: partial(inputs, *x), [inputs[at] for at in floating], tangents)

    return jvp, (list(shapes), [shapes[at] for at in floating])


def _vjp(function: Function, shapes: Sequence[Any]) -> tuple[Function, Sequence[Any]]:
    floating, partial = _differentiable(function, shapes)

    def vjp(inputs: Sequence[Any], cotangents: list[Any]) -> Any:
        _, pull_back = jax.vjp(lambda *x: partial(inputs, *x), *(inputs[at] for at in floating))
        return pull_back(cotangents)

    outputs = jax.eval_shape(partial, list(shapes), *(shapes[at] for at in floating))
    return vjp, (list(shapes), outputs)


def _vmap(function: Function, shapes: Sequence[Any]) -> tuple[Function, Sequence[Any]]:
    if not shapes:
        raise Unavailable("This call has no array input to map over.")
    batched = [jax.ShapeDtypeStruct((BATCH, *each.shape), each.dtype) for each in shapes]
    return jax.vmap(lambda *inputs: jax.tree.leaves(function(*inputs))), batched


_TRANSFORMS = {"jvp": _jvp, "vjp": _vjp, "vmap": _vmap}
