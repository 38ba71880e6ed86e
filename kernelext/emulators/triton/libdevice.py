"""This module implements the GPU's maths library in NumPy, since Triton's interpreter lacks it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Function = Callable[..., np.ndarray]


def by_torch(function: Any) -> Function:
    return lambda x: function(torch.from_numpy(x.copy())).numpy()


def _in_double(function: Any) -> Function:
    return lambda x: function(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)


def fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    wide = np.longdouble if z.dtype == np.float64 else np.float64
    return (np.multiply(x, y, dtype=wide) + z).astype(z.dtype)


def _ilogb(x: np.ndarray) -> np.ndarray:
    limits = np.iinfo(np.int32)
    special = np.where(np.isinf(x), limits.max, limits.min)
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, special).astype(np.int32)


_NUMPY = """abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan ldexp log
log10 log1p log2 nextafter rint signbit sin sinh sqrt tan tanh trunc"""
_INVERTED = ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERTED},
    **{name: by_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")},
    **{n: _in_double(getattr(torch.special, f"bessel_{n}")) for n in ("j0", "j1", "y0", "y1")},
    "add_rn": np.add,
    "cyl_bessel_i0": _in_double(torch.special.i0),
    "cyl_bessel_i1": _in_double(torch.special.i1),
    "div_rn": np.divide,
    "divide": np.divide,
    "erfcx": _in_double(torch.special.erfcx),
    "exp10": lambda x: 10**x,
    "finite": np.isfinite,
    "fma": fma,
    "fma_rn": fma,
    "ilogb": _ilogb,
    "isfinited": np.isfinite,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "mul_rn": np.multiply,
    "nearbyint": np.rint,
    "normcdf": _in_double(torch.special.ndtr),
    "pow": lambda x, y: np.power(x, y, dtype=np.float64).astype(x.dtype),
    "rcp_rn": np.reciprocal,
    "round": lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]),  # halves go away from zero
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt_rn": np.sqrt,
    "sub_rn": np.subtract,
}


_INTEGERS = {"int": np.int32, "uint": np.uint32, "ll": np.int64, "ull": np.uint64}
_ROUNDINGS = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}


def _to_integer(dtype: Any, rounded: Function, x: np.ndarray) -> np.ndarray:
    limits = np.iinfo(dtype)  # a GPU saturates
    whole: np.ndarray = np.nan_to_num(rounded(x).astype(np.longdouble)).clip(limits.min, limits.max)
    return whole.astype(dtype)


@functools.cache
def find(name: str) -> Function:
    """Return a function by name. `fast_tanhf` and the like are as exact as the plain ones."""
    if cast := re.fullmatch(r"(?:float|double)2(int|uint|ll|ull)_r([nzdu])", name):
        return functools.partial(_to_integer, _INTEGERS[cast[1]], _ROUNDINGS[cast[2]])
    plain = name.removeprefix("fast_")
    for candidate in (plain, plain.removesuffix("f")):
        if candidate in _FUNCTIONS:
            return _FUNCTIONS[candidate]
    raise NotImplementedError(f"libdevice.{name}")
