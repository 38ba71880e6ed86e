"""These reductions and scans combine whole blocks at once, where Triton's go element by element."""

from collections.abc import Callable

import numpy as np

Arrays = list[np.ndarray]
Combine = Callable[[Arrays, Arrays], Arrays]


def plainly(op: np.ufunc, left: Arrays, right: Arrays) -> Arrays:
    """Combine one pair of arrays with `op`, and any marks of undefined values that follow them."""
    return [op(left[0], right[0]), *map(np.maximum, left[1:], right[1:])]


def _neighbours(arrays: Arrays, combine: Combine) -> Arrays:
    return combine([array[0::2] for array in arrays], [array[1::2] for array in arrays])


def reduce(arrays: Arrays, combine: Combine) -> Arrays:
    """Reduce along the first axis, whose length is a power of two, and keep that axis."""
    while len(arrays[0]) > 1:
        arrays = _neighbours(arrays, combine)
    return arrays


def scan(arrays: Arrays, combine: Combine) -> Arrays:
    """Return the inclusive scan along the first axis."""
    if len(arrays[0]) == 1:
        return arrays
    odds = scan(_neighbours(arrays, combine), combine)
    # Roll instead of slicing, as a block's sides must be powers of two. The first result is unused.
    evens = combine([np.roll(odd, 1, 0) for odd in odds], [array[0::2] for array in arrays])
    results = [np.empty_like(array) for array in arrays]
    for result, array, even, odd in zip(results, arrays, evens, odds, strict=True):
        result[0::2], result[1::2], result[0] = even, odd, array[0]
    return results
