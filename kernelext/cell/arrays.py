"""Recognises each framework's arrays without importing a framework."""

import sys

_ARRAY_TYPES = {
    "torch": ("Tensor",),
    "jax": ("Array", "core.Tracer", "ShapeDtypeStruct", "Ref"),
    "numpy": ("ndarray",),
}


def array_types() -> dict[str, tuple[type, ...]]:
    """By package, for those that the user has imported."""
    found = {}
    for package, names in _ARRAY_TYPES.items():
        if sys.modules.get(package) is not None:
            paths = [f"{package}.{name}".rpartition(".") for name in names]
            found[package] = tuple(getattr(sys.modules[module], name) for module, _, name in paths)
    return found
