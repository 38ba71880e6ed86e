"""Recognises each framework's arrays without importing a framework."""

import sys
from operator import attrgetter

_ARRAY_TYPES = {
    "torch": ("Tensor",),
    "jax": ("Array", "core.Tracer", "ShapeDtypeStruct", "Ref"),
    "numpy": ("ndarray",),
}


def array_types() -> dict[str, tuple[type, ...]]:
    """By package, for those that the user has imported."""
    return {
        package: tuple(attrgetter(name)(module) for name in names)
        for package, names in _ARRAY_TYPES.items()
        if (module := sys.modules.get(package))
    }
