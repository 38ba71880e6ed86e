"""This module formats an array's stored values as text."""

from typing import Any

import numpy as np

_MOST = 4  # of a vector's elements


def full(value: Any) -> str:
    """Format a value with enough digits to tell it from its neighbours in its dtype."""
    if np.ndim(value):
        parts = [full(each) for each in value.flat[:_MOST]] + ["…"] * (value.size > _MOST)
        return f"[{', '.join(parts)}]"
    return str(value).strip("()").removesuffix(".0")


def brief(value: Any) -> str:
    """Format a value briefly enough to fit in a cell of the pattern."""
    if np.ndim(value):
        return f"[{brief(value.flat[0])}, …]" if value.size > 1 else full(value)
    if value.dtype.kind in "bc":
        return f"{complex(value):.2g}".strip("()") if value.dtype.kind == "c" else str(int(value))
    return text if len(text := full(value)) <= 6 else f"{float(value):.3g}"


def strength(values: np.ndarray) -> np.ndarray:
    """Return a real number to colour each value by: itself, or else its largest magnitude."""
    if values.ndim == 1 and values.dtype.kind != "c":
        return values.astype(np.float64)
    sizes = np.abs(values)
    return np.asarray(sizes.max(tuple(range(1, values.ndim)), initial=0), np.float64)
