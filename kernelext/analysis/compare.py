"""This module decides whether an array differs from eager's by rounding or by a real error."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernelext.model import Mismatch

# Each pair is relative, then absolute. A dtype that isn't a float must match exactly.
TOLERANCES = {
    "float64": (1e-9, 1e-10),
    "complex128": (1e-9, 1e-10),
    "float32": (1e-4, 1e-5),
    "complex64": (1e-4, 1e-5),
    "float16": (2e-3, 1e-4),
    "complex32": (2e-3, 1e-4),
    "bfloat16": (1.6e-2, 1e-3),
}
_NARROWER = (0.25, 1e-2)  # float8
ROUNDING = "`{}` is past the tolerance, but float64 shows that this is rounding."
_MOST_FROM_A_CAST = 0.125  # of an array's largest value: sixteen of bfloat16's steps
_BINS = (64, 128)


class Array(NamedTuple):
    values: np.ndarray  # a float narrower than float32 is widened to it
    dtype: str


@dataclass(frozen=True)
class Tolerance:
    """These are the user's tolerances. If either is given, no excess is excused as rounding."""

    rtol: float | None = None
    atol: float | None = None


class Reference(Protocol):
    """A Reference gives eager's values by key. Only `expected` is called until they differ."""

    def expected(self, key: Any) -> Array: ...

    def exact(self, key: Any) -> np.ndarray | None:
        """Return the value computed in float64, if that is possible."""

    def as_cast(self, key: Any) -> np.ndarray | None:
        """Return the float64 value that keeps the program's casts to 16 bits or fewer, if any."""

    def nearby(self, key: Any) -> list[np.ndarray]:
        """Return the float64 value again for each of `roundings`, applied after every operation."""

    def unset(self, key: Any) -> np.ndarray | bool:
        """Return a mask of the elements that come from uninitialized memory."""


class Verdict(NamedTuple):
    error: float = 0.0  # the largest absolute error
    rounded: bool = False  # some elements were past the tolerance, but only by rounding
    mismatch: Mismatch | None = None
    message: str = ""  # empty unless the array is wrong
    drops_cast: bool = False  # whether it would be right if the program didn't cast


def roundings(dtype: str) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Return ways to round each float64 operation, a little worse than a kernel would.

    Two round to even and to odd, so that one of them tips a near tie. The others round down and up,
    so that errors don't cancel.
    """
    bits = 50 if dtype in ("float64", "complex128") else 21
    ways: list[Callable[[np.ndarray], Any]] = [lambda k: k & 1, lambda k: ~k & 1]
    ways += [np.zeros_like, np.ones_like]
    return [functools.partial(_rounded, bits, up) for up in ways]


def _rounded(bits: int, up: Callable[[np.ndarray], Any], values: np.ndarray) -> np.ndarray:
    """Round to `bits` bits. An already rounded value is unchanged, so equal values stay equal."""
    if values.dtype.kind == "c":
        parts = np.stack([values.real, values.imag], -1)
        return _rounded(bits, up, parts).view(np.complex128)[..., 0]
    whole, dropped = values.view(np.int64), 53 - bits
    kept = whole >> dropped
    exact = (kept << dropped == whole) | ~np.isfinite(values)
    return np.where(exact, whole, (kept + up(kept)) << dropped).view(np.float64)


def compare(label: str, got: Array, key: Any, reference: Reference, given: Tolerance) -> Verdict:
    expected = reference.expected(key)
    if (got.dtype, got.values.shape) != (expected.dtype, expected.values.shape):
        kinds = [f"{each.dtype}{list(each.values.shape)}" for each in (got, expected)]
        return Verdict(math.inf, message=f"`{label}` is {kinds[0]}, and eager's is {kinds[1]}.")
    with np.errstate(all="ignore"):
        ours, eager = np.atleast_1d(got.values, expected.values)
        error = _distance(ours, eager)
        allowed = _allowed(eager, got.dtype, given)
        wrong = error > allowed
        if not wrong.any():
            return Verdict(float(error.max(initial=0)))
        error[np.broadcast_to(reference.unset(key), error.shape)] = 0
        wrong = error > allowed
        rounded, exact = bool(wrong.any()), reference.exact(key)
        exact = None if exact is None or exact.shape != got.values.shape else np.atleast_1d(exact)
        drops_cast = False
        if rounded and exact is not None and given == Tolerance():
            past, off = wrong.copy(), _distance(ours, exact)
            # An infinite error is a NaN or an infinity in the wrong place, which nothing excuses.
            off[np.isinf(error)] = np.inf
            wrong &= off > allowed + _noise(eager, exact, 16)
            for sample in reference.nearby(key) if np.isfinite(off[wrong]).any() else ():
                if sample.shape == got.values.shape:
                    wrong &= off > allowed + _noise(np.atleast_1d(sample), exact, 8)
                    wrong &= np.isinf(error) | (ours != sample)
            if not wrong.any() and _is_float(eager):
                as_cast = reference.as_cast(key)
                wrong = past & _needs_a_cast(ours, eager, allowed, as_cast)
                drops_cast = bool(wrong.any())
                exact = np.atleast_1d(as_cast) if drops_cast and as_cast is not None else exact
    if not wrong.any():
        return Verdict(float(error.max()), rounded)
    errors = np.where(wrong, error, 0)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    count, index = int(wrong.sum()), tuple(map(int, worst))[: got.values.ndim]
    there = ours[worst].item(), eager[worst].item(), None if exact is None else exact[worst].item()
    mismatch = Mismatch(label, got.values.shape, got.dtype, count, index, *there, _binned(errors))
    where = f" in {count:,} of {wrong.size:,} elements" * (wrong.size > 1)
    message = f"`{label}` differs from eager{where}."
    return Verdict(float(error.max()), False, mismatch, message, drops_cast)


def _needs_a_cast(
    ours: np.ndarray, eager: np.ndarray, allowed: Any, as_cast: np.ndarray | None
) -> np.ndarray | bool:
    """Mark where a kernel is nearer float64 only because it skips a cast that the result is about.

    Compilers keep a narrow intermediate in float32. That is rounding while it moves the result by
    a few of the narrow type's steps, and a different program once it moves it by far more.
    """
    if as_cast is None or np.atleast_1d(as_cast).shape != ours.shape:
        return False
    as_cast = np.atleast_1d(as_cast)
    few_steps = _MOST_FROM_A_CAST * _finite(np.abs(eager)).max(initial=0)
    return _distance(ours, as_cast) > allowed + few_steps + _noise(eager, as_cast, 16)


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind in "fc"


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return absolute differences, infinite where only one is a NaN or their infinities differ."""
    if not _is_float(a):
        # Large integers that differ may be the same float.
        return np.maximum(np.abs(a.astype(np.float64) - b), a != b)
    distance: np.ndarray = np.abs(a - b)
    distance[np.isnan(distance)] = np.inf
    distance[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return distance


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def _allowed(eager: np.ndarray, dtype: str, given: Tolerance) -> np.ndarray | float:
    if not _is_float(eager):
        return 0.0
    rtol, atol = TOLERANCES.get(dtype, _NARROWER)
    size = _finite(np.abs(eager))
    # Without this scaling, any two arrays of tiny numbers, such as gradients, would match.
    atol *= min(1.0, float(size.max(initial=0)) or 1.0)
    relative = rtol if given.rtol is None else given.rtol
    return (atol if given.atol is None else given.atol) + relative * size


def _noise(sample: np.ndarray, exact: np.ndarray, margin: int) -> np.ndarray | float:
    """Estimate a kernel's rounding error from a sample's, at each element and along each axis."""
    if not _is_float(sample):
        return 0.0
    own = _finite(_distance(sample, exact))
    noise = 4 * own
    for axis in range(own.ndim):
        # Take the median, so that one huge or flipped element doesn't excuse its neighbours.
        noise = np.maximum(noise, margin * np.median(own, axis, keepdims=True))
    return noise


def _binned(errors: np.ndarray) -> np.ndarray:
    grid = errors.reshape(-1, errors.shape[-1])
    for axis, most in enumerate(_BINS):
        bins = min(grid.shape[axis], most)
        grid = np.maximum.reduceat(grid, np.arange(bins) * grid.shape[axis] // bins, axis)
    return grid
