"""This module counts the distinct elements of a buffer that some index expressions reach."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Loop = tuple[Any, dict[Any, int]]  # a SymPy expression, and the range of each of its variables

_MOST_LISTED = 2**18  # indices. Past this, accesses are taken not to overlap.
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("Add", "Identity"), operator.add),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **{"Mul": operator.mul, "Max": np.maximum, "Min": np.minimum},
}


class _Unknown(Exception):
    """The index has a function that isn't listed."""


def elements(loops: list[Loop], size: int) -> int:
    """Return how many of `size` elements are reached."""
    counts = [_count(*loop) for loop in loops]
    steps = [_steps(*loop) for loop in loops]
    is_simple = len(loops) == 1 and counts[0] == steps[0] and _is_injective(*loops[0])
    if not is_simple and sum(steps) <= _MOST_LISTED:
        try:
            listed = np.concatenate([_listed(*loop).ravel() for loop in loops])
        except _Unknown:
            return min(sum(counts), size)
        return len(np.unique(listed[(listed >= 0) & (listed < size)]))  # the others are masked
    return min(sum(counts), size)


def _steps(index: Any, ranges: dict[Any, int]) -> int:
    return math.prod(n for variable, n in ranges.items() if index.has(variable))


def _count(index: Any, ranges: dict[Any, int]) -> int:
    """Bound one access. A variable that is only divided, as for a broadcast, has fewer values."""
    count = 1
    for variable in index.free_symbols:
        terms = [term for term in index.as_ordered_terms() if term.has(variable)]
        count *= min(ranges[variable], math.prod(_values(t, variable, ranges) for t in terms))
    return count


def _values(term: Any, variable: Any, ranges: dict[Any, int]) -> int:
    part = term.as_coeff_Mul()[1]
    kind, (first, *rest) = type(part).__name__, part.args or (None,)
    if first != variable or kind not in ("FloorDiv", "ModularIndexing") or not rest[0].is_Integer:
        return ranges[variable]
    moduli = [int(each) for each in rest[1:] if each.is_Integer]
    return min([-(-ranges[variable] // int(rest[0])), *moduli])


def _is_injective(index: Any, ranges: dict[Any, int]) -> bool:
    """Say whether this is a plain sum, each of whose strides passes all the smaller ones."""
    terms = [term.as_coeff_Mul() for term in index.as_ordered_terms() if not term.is_Integer]
    if not all(variable in ranges for _, variable in terms):
        return False
    reach = 0
    for stride, size in sorted((abs(int(stride)), ranges[v]) for stride, v in terms):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def _listed(index: Any, ranges: dict[Any, int]) -> np.ndarray:
    used = [variable for variable in ranges if index.has(variable)]
    axes = dict(zip(used, np.ix_(*(np.arange(ranges[each]) for each in used)), strict=True))

    def value(part: Any) -> Any:
        if part.is_Integer:
            return int(part)
        if part in axes:
            return axes[part]
        kind, operands = type(part).__name__, list(map(value, part.args))
        if kind == "ModularIndexing":
            return operands[0] // operands[1] % operands[2]
        if kind not in _FOLDS:
            raise _Unknown
        return functools.reduce(_FOLDS[kind], operands)

    return np.asarray(value(index))
