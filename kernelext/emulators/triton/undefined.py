"""This module follows the values that a masked load with no `other` leaves undefined.

A value's marks are an array of its shape. Each is 0, or names a lane that was masked off.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_KEY = "kernelext_undefined"
# These only move elements about, so they move the marks in the same way.
_MOVES = {
    "reshape",
    "trans",
    "expand_dims",
    "broadcast",
    "splat",
    "unsplat",
    "cat",
    "join",
    "split",
}


def marks(value: Any) -> np.ndarray | None:
    return value.attr.get(_KEY) if type(value) is TensorHandle else None


def marks_or_zeros(handle: Any) -> np.ndarray:
    found = marks(handle)
    return np.zeros(handle.data.shape, np.int64) if found is None else found


def mark(handle: Any, found: Any) -> None:
    if found.any():
        handle.attr[_KEY] = np.broadcast_to(found, handle.data.shape)


def following(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the builder's method `create_<name>`, so that it marks what depends on a mark."""
    rule = _RULES.get(name, of_any)

    def follow(builder: Any, *args: Any, **named: Any) -> Any:
        result = method(builder, *args, **named)
        if not builder.masked or all(marks(each) is None for each in args):
            return result
        if name in _MOVES:
            moved = method(builder, *map(_as_values, args), **named)
            for part, its in zip(result, moved, strict=True) if name == "split" else ():
                mark(part, its.data)
            if name != "split":
                mark(result, moved.data)
        elif type(result) is TensorHandle:
            mark(result, rule(*args))
        return result

    return follow


def _as_values(value: Any) -> Any:
    return TensorHandle(marks_or_zeros(value), tl.int64) if type(value) is TensorHandle else value


def of_any(*args: Any) -> Any:
    first, *others = (found for each in args if (found := marks(each)) is not None)
    for other in others:
        first = np.maximum(first, other)
    return first


def _unless_decided(decides: Callable[[np.ndarray], Any]) -> Callable[..., Any]:
    """Return the rule for an operation that one operand can settle, as 0 settles an `and`."""

    def rule(a: Any, b: Any) -> Any:
        settled = [decides(each.data) & (marks_or_zeros(each) == 0) for each in (a, b)]
        return np.where(settled[0] | settled[1], 0, of_any(a, b))

    return rule


def _selected(condition: Any, a: Any, b: Any) -> Any:
    chosen = np.where(condition.data, marks_or_zeros(a), marks_or_zeros(b))
    return np.maximum(chosen, marks_or_zeros(condition))


def _product(a: Any, b: Any, total: Any, *_: Any) -> Any:
    """Zeros in the other operand don't help, since an undefined float may be a NaN."""
    rows = marks_or_zeros(a).max(-1, keepdims=True)
    columns = marks_or_zeros(b).max(-2, keepdims=True)
    return np.maximum(np.maximum(rows, columns), marks_or_zeros(total))


def _gathered(source: Any, indices: Any, axis: int) -> Any:
    taken = np.take_along_axis(marks_or_zeros(source), indices.data, axis)
    return np.maximum(taken, marks_or_zeros(indices))


def _counted(values: Any, bins: Any, mask: Any = None) -> Any:
    if mask is None:
        return marks_or_zeros(values).max()
    return np.maximum(marks_or_zeros(values) * mask.data, marks_or_zeros(mask)).max()


_RULES: dict[str, Callable[..., Any]] = {
    "select": _selected,
    "and": _unless_decided(lambda data: data == 0),
    "mul": _unless_decided(lambda data: data == 0),  # of integers
    "or": _unless_decided(lambda data: ~data == 0),
    "dot": _product,
    "dot_scaled": lambda *args: max(m.max() for each in args if (m := marks(each)) is not None),
    "gather": _gathered,
    "histogram": _counted,
}
