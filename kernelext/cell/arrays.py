"""This module recognises each framework's arrays without importing a framework."""

import sys
from operator import attrgetter

import numpy as np

_ARRAY_TYPES = {
    "torch": ("Tensor",),
    "jax": ("Array", "core.Tracer", "ShapeDtypeStruct", "Ref"),
    "numpy": ("ndarray",),
}


def array_types() -> dict[str, tuple[type, ...]]:
    """Return the array classes of each package that the user has already imported."""
    return {
        package: tuple(attrgetter(name)(module) for name in names)
        for package, names in _ARRAY_TYPES.items()
        if (module := sys.modules.get(package))
    }


def has_same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
