"""This module notices a ShapeDtypeStruct that is meant to stand for several arrays.

An input is known by its identity, so `[layer] * 12` or `(params, params)` is traced as one array.
That is right for real arrays, which do share their memory, but seldom what a shape's author means.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from kernelext.cell import labels
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach

# A library's own objects may hold one array twice on purpose, as Flax does a tied weight.
_WALKED = (jax.ShapeDtypeStruct, dict, list, tuple)


def uncounted(program: Program, inputs: Sequence[Found]) -> list[str]:
    """Describe, for an estimate's gaps, the first place where an input's shape is used again."""
    shapes = {id(value) for _, value in inputs if isinstance(value, jax.ShapeDtypeStruct)}
    for again, first, value in _repeats(program) if shapes else ():
        inside = Reach(through_code=False)
        inside.add([Found(first, value)])
        if not shapes.isdisjoint(inside.arrays["jax"]):
            return [f"`{again}`, which is `{first}` again (make a ShapeDtypeStruct for each array)"]
    return []


def _repeats(program: Program) -> Iterator[tuple[str, str, Any]]:
    """Yield a later label and the first one of each shape or container that has several."""
    names = dict.fromkeys(filter(program.defines, program.reads))
    pending = collections.deque((name, program.lookup(name)) for name in names)
    first: dict[int, str] = {}
    reported: set[int] = set()
    while pending:
        label, value = pending.popleft()
        if id(value) in reported or not isinstance(value, _WALKED):
            continue
        if id(value) in first:
            reported.add(id(value))
            yield label, first[id(value)], value
            continue
        first[id(value)] = label
        if not isinstance(value, jax.ShapeDtypeStruct):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += ((labels.bounded(labels.item(label, key)), item) for key, item in items)
