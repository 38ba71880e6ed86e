"""This module counts the FLOPs and bytes of a jaxpr's equations, and finds silent promotions."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from kernelext.backends.jax.groups import is_transposed
from kernelext.backends.jax.jaxprs import bodies_of, is_floating, variables

_EACH = re.compile(
    "add|add_any|sub|mul|div|rem|neg|abs|max|min|clamp|sign|floor|ceil|round|.*square|(integer_)?pow"
    "|r?sqrt|cbrt|exp.*|log.*|a?(sin|cos|tan)h?|atan2|erf.*|[ld]i?gamma|igamma.*|polygamma|zeta"
    "|bessel.*|cum.*|nextafter"
)
_FOLDS = re.compile("reduce_(sum|prod|max|min)|arg(max|min)")
_FREE = re.compile(
    ".*(slice|broadcast|convert|reshape|sharding|ref|tiled?|get|swap|gather|split|stack).*|iota|rev"
    "|transpose|squeeze|expand_dims|concatenate|pad|select_n|copy.*|device_put|stop_gradient|name"
    "|freeze|scatter|sort|top_k|real|imag|complex|conj|eq|ne|[lg][te]|is_finite|empty.*|reshard"
    "|reduce_precision|optimization_barrier|debug.*|all_to_all|ppermute|pvary|psum.*|.*(to|from)dense"
    "|.*_callback"  # these run on the host
    "|maybe_set|select_if_vmap|nonbatchable|nontraceable|nondifferentiable_backward"  # from Equinox
)
_ATTENTION = re.compile("dot_product_attention_(?:fp8_)?(fwd|bwd)_wrapper")  # cuDNN's
_UPDATES = {"dynamic_update_slice", "swap", "addupdate"}
_READS_WHAT_IT_GIVES = {"slice", "dynamic_slice", "gather", "get"}


def _is_floating(atom: Any) -> bool:
    return is_floating(atom.aval)


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))


def flops(eqn: Any) -> int | None:
    """Return the FLOPs of one run of an equation that has no body, or None if they aren't known."""
    name, params, operands = eqn.primitive.name, eqn.params, eqn.invars
    if not any(map(_is_floating, operands)):
        return 0
    made = sum(map(_size, eqn.outvars))
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * made * math.prod(operands[0].aval.shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        features = operands[1].aval.shape[params["dimension_numbers"].rhs_spec[0]]
        # A strided convolution's transpose spreads its input out, and skips the zeros between.
        return 2 * made * _size(operands[1]) // max(features * math.prod(params["lhs_dilation"]), 1)
    if name in ("bcoo_dot_general", "bcsr_dot_general"):
        (_, contracted), (_, batch) = params["dimension_numbers"]
        dense = operands[-1].aval.shape
        others = math.prod(n for axis, n in enumerate(dense) if axis not in (*contracted, *batch))
        return 2 * _size(operands[0]) * others
    if attention := _ATTENTION.fullmatch(name):
        keys = operands[1].aval.shape[2 if params["layout"] else 1]  # BNTH is 1, and BTNH is 0
        # The backward pass computes the scores again, and then four gradients.
        return 2 * _size(operands[0]) * keys * (2 if attention[1] == "fwd" else 5)
    if name in ("polynomial", "fmuladd"):  # a product and a sum for each coefficient but one
        return 2 * made * (len(operands) - 2)
    if name.startswith("reduce_window_"):
        return made * math.prod(params["window_dimensions"])
    if name.startswith("scatter-") or name == "addupdate":
        return _size(operands[1 if name == "addupdate" else 2])
    if _EACH.fullmatch(name):
        return made
    return _size(operands[0]) if _FOLDS.fullmatch(name) else 0 if _FREE.fullmatch(name) else None


def nbytes(eqn: Any) -> int:
    """Return the bytes that one run would read and write if it were a kernel of its own."""
    name, moved = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
    if name in _READS_WHAT_IT_GIVES:
        moved = eqn.outvars * 2
    elif name.startswith(("scatter", "maybe_set")) or name in _UPDATES:  # in place
        moved = [eqn.invars[1 if name in _UPDATES else 2]] * 2
    arrays = [atom for atom in variables(moved) if hasattr(atom.aval, "dtype")]
    return sum(_size(a) * a.aval.dtype.itemsize for a in arrays)


def trips(eqn: Any) -> int | None:
    """Return how often the equation's bodies run each time that it does, or None if unknown."""
    name = eqn.primitive.name
    if name == "pallas_call":
        grid = eqn.params["grid_mapping"].grid
        return math.prod(grid) if all(isinstance(size, int) for size in grid) else None
    if name == "shard_map":
        manual = eqn.params.get("manual_axes") or eqn.params.get("newly_manual_axes") or ()
        return math.prod(eqn.params["mesh"].shape[axis] for axis in manual)
    return int(eqn.params["length"]) if name == "scan" else None if name == "while" else 1


def is_run(eqn: Any, body: Any) -> bool:
    """Say whether a body ever runs. A linear solve has three that only serve its derivatives."""
    return eqn.primitive.name != "custom_linear_solve" or body is eqn.params["jaxprs"].solve.jaxpr


def promotions(jaxpr: Any, site: Callable[[Any], Hashable]) -> Iterator[tuple[Any, str, str]]:
    """Yield the last equation of each user's call that takes two float types and gives the wider.

    An `astype` is a call of its own, and what a library widens inside comes back narrow. The
    backward pass is left out, since there a narrowing cast turns into a widening one.
    """
    widths = {atom.aval.dtype for eqn in jaxpr.eqns for atom in eqn.invars if _is_floating(atom)}
    for _, run in itertools.groupby(jaxpr.eqns, site) if len(widths) > 1 else ():
        eqns = list(run)
        inner = {var for eqn in eqns for var in eqn.outvars}
        folds = any(_FOLDS.fullmatch(eqn.primitive.name) for eqn in eqns)
        taken = [
            atom.aval
            for eqn in eqns
            for atom in filter(_is_floating, eqn.invars)
            if (atom not in inner if variables([atom]) else not folds)
        ]
        for result in (var.aval.dtype for var in filter(_is_floating, eqns[-1].outvars[:1])):
            narrow = (a.dtype for a in taken if a.shape and a.dtype.itemsize < result.itemsize)
            # A body is looked at in its own right, unless it is one of jax.numpy's helpers.
            is_helper = str(eqns[-1].params.get("name")).startswith("_where")
            has_body = bodies_of(eqns[-1]) and not is_helper
            takes_wide = result in {a.dtype for a in taken}
            is_own = not (has_body or is_transposed(eqns[-1]))
            if is_own and takes_wide and (dtype := next(narrow, None)):
                yield eqns[-1], str(dtype), str(result)
    for eqn in itertools.filterfalse(is_transposed, jaxpr.eqns):
        for body in bodies_of(eqn):
            yield from promotions(body, site)
