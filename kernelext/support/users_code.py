"""This module tells the user's own code from that of Python and of installed packages."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_LAYERS = re.compile(r"[/\\](nn|linen|layers|haiku)[/\\]|nnx.helpers")
# These are to JAX what `torch.nn` is to PyTorch, so the line that calls them is the model's.
LAYER_LIBRARIES = {"flax", "equinox", "haiku", "keras", "optax", "chex", "einops", "opt_einsum"}
_FRAMEWORKS = {"torch", "functorch", "triton", "jax", "jaxlib", "jax_plugins", "numpy"}
_HIDDEN = {*_FRAMEWORKS, "kernelext", "IPython", "ipykernel", "typing_extensions"}


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Say whether this is a cell or a file of the user's own, and not an installed package's."""
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<string>", "<eval_with_key>", "<decorator"))
    packages = [sys.modules.get(name) for name in ("kernelext", "torch", "jax")]
    roots = [sysconfig.get_path("stdlib")]
    roots += [str(Path(p.__file__).parent) for p in packages if p and p.__file__]
    return not (_LIBRARY.search(filename) or filename.startswith(tuple(r + os.sep for r in roots)))


@functools.lru_cache(maxsize=4096)
def package_of(filename: str) -> str:
    """Name the installed package that a file is in, unless it is a framework or runs the cell."""
    inside = _LIBRARY.split(filename)
    name = re.split(r"[/\\.]", inside[-1])[0] if inside[1:] else ""
    return "" if name in _HIDDEN else name


def may_have_layers(filename: str) -> bool:
    """Say whether a callable class in this file is a layer, and not a transformation's wrapper."""
    return package_of(filename) not in LAYER_LIBRARIES or bool(_LAYERS.search(filename))


@functools.lru_cache(maxsize=4096)
def is_shown(filename: str) -> bool:
    """Say whether a model's own source may be in this file."""
    return is_users(filename) or bool(package_of(filename))


def is_users_module(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return name != "builtins"
    filename = vars(module).get("__file__")
    return isinstance(filename, str) and is_users(filename)
