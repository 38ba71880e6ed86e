"""See the graph and kernels that a JAX or PyTorch cell becomes: `%load_ext kernelext`."""

# ruff: noqa: F403, F405 - `__getattr__` supplies the names that type checkers get from `import *`
import importlib
import sys
from typing import TYPE_CHECKING, Any

from kernelext.support import slots
from kernelext.support.version import __version__ as __version__

if TYPE_CHECKING:
    from kernelext.api import *

__all__ = [
    "Bench",
    "Check",
    "Diff",
    "Finding",
    "Kernel",
    "Layout",
    "Node",
    "Op",
    "Refs",
    "Run",
    "Stage",
    "Trace",
    "Unavailable",
    "bench",
    "check",
    "clear_caches",
    "dashboard",
    "devices",
    "fx",
    "irdiff",
    "jaxpr",
    "kernels",
    "lazy",
    "load",
    "metal",
    "op",
    "recompiles",
    "refs",
    "run_on",
    "show",
    "sparse",
    "trace",
]

slots.views = lambda: importlib.import_module("kernelext.views.registry")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `%load_ext` and the helper process start fast."""
    if name not in __all__:
        raise AttributeError(f"module 'kernelext' has no attribute {name!r}")
    return getattr(importlib.import_module("kernelext.api"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from kernelext import magics

    magics.register(shell)


def unload_ipython_extension(shell: Any) -> None:
    from kernelext import magics
    from kernelext.features.dashboard.history import history
    from kernelext.views import live

    magics.unregister(shell)
    live.close_all()
    history.clear()  # after the widgets close, so that a dashboard's static view keeps its list
    if worker := sys.modules.get("kernelext.worker"):
        worker.helper.stop()
