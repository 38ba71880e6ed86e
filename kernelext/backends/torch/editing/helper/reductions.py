"""This module relates a reduction's result to the buffers that it passes through on its way."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from kernelext.backends.torch.editing.helper.call import Layout
from kernelext.backends.torch.editing.helper.values import Value

_REDUCTIONS = ("sum", "prod", "amax", "amin", "max", "min", "mean", "var", "var_mean")
_SOFTMAX = "prepare_softmax_online"
_FINISHED_BY = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


class Formula(NamedTuple):
    value: Value
    buffers: list[Any]
    text: str  # with a field for each of the buffers
    factor: str = ""


def formulas(node: Any, buffers: list[Any]) -> Iterator[Formula]:
    """Say how to finish each partial result, such as a split sum or a mean's undivided one."""
    value = Value(node, 0 if isinstance(node.meta.get("val"), list | tuple) else None)
    if value.op not in (*_REDUCTIONS, _SOFTMAX) or not value.is_float:
        return
    source = value.args[0]
    if free_unbacked_symbols(source.example):
        return
    count = math.prod(source.shape) // max(math.prod(value.shape), 1)
    if value.op.startswith("var"):
        yield from _moments(value, count, buffers)
        return
    if value.op == _SOFTMAX:
        yield from _softmax(value, buffers)
        return
    for buffer in buffers:
        if function := _FINISHED_BY.get(_kind(buffer)):
            divided = f" / {count}" * (value.op == "mean")
            yield Formula(value, [buffer], _finished("{0}", buffer, value, function) + divided)


def _moments(variance: Value, count: int, buffers: list[Any]) -> Iterator[Formula]:
    """Inductor finds a variance and its mean from two plain sums, or by Welford's algorithm."""
    correction = variance.argument("correction")
    divided = f" / {count - (1 if correction is None else correction)}"
    means = [Value(variance.node, 1)] if variance.at is not None else []
    if len(sums := [buffer for buffer in buffers if _kind(buffer) == "sum"]) == 2:
        for mean in means:
            yield Formula(mean, sums[:1], f"{_finished('{0}', sums[0], mean)} / {count}")
        yield Formula(variance, sums[1:], _finished("{0}", sums[1], variance) + divided)
    moments = [buffer for buffer in buffers if _kind(buffer).startswith("welford")]
    for start in range(0, len(moments), 3):
        _, squares, _ = parts = moments[start : start + 3]  # with the means and the counts
        if _is_whole(squares, variance):
            yield Formula(variance, [squares], _finished("{0}", squares, variance) + divided)
            continue
        centre = "(({0} * {2}).sum(-1, True) / {2}.sum(-1, True))"
        spread = f"({{1}} + {{2}} * ({{0}} - {centre}) ** 2)"
        # Wrong counts would hardly move a variance of random numbers.
        counted = f" * {_finished('{2}', squares, variance)} / {count}"
        yield Formula(variance, parts, _finished(spread, squares, variance) + divided, counted)
        for mean in means:
            yield Formula(mean, parts, f"{centre}.reshape({mean.shape})")


def _softmax(top: Value, buffers: list[Any]) -> Iterator[Formula]:
    """A long row is split into parts, each with its maximum and its own sum of exponentials."""
    parts = [buffer for buffer in buffers if _kind(buffer) == "online_softmax_reduce"][:2]
    if len(parts) == 2 and not _is_whole(parts[0], top):
        rescaled = "({1} * ({0} - {0}.amax(-1, True)).exp())"
        yield Formula(top, parts, _finished("{0}", parts[0], top, "amax"))
        yield Formula(Value(top.node, 1), parts, _finished(rescaled, parts[0], top))


def _kind(buffer: Any) -> str:
    return str(getattr(getattr(buffer, "data", None), "reduction_type", ""))


def _is_whole(buffer: Any, value: Value) -> bool:
    return math.prod(Layout.of(buffer.get_layout()).size) == math.prod(value.shape)


def _finished(expression: str, buffer: Any, value: Value, function: str = "sum") -> str:
    """A split reduction keeps its parts along the last axis."""
    reduced = "" if _is_whole(buffer, value) else f".{function}(-1)"
    return f"{expression}{reduced}.reshape({value.shape})"
