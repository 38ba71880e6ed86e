"""See the graph and kernels that a JAX or PyTorch cell becomes: `%load_ext kernelext`."""

# ruff: noqa: F403, F405 - `__getattr__` supplies the names that type checkers get from `import *`
import importlib
import sys
from typing import TYPE_CHECKING, Any

from kernelext.support import slots
from kernelext.support.version import __version__ as __version__

if TYPE_CHECKING:
    from kernelext.api import *
    from kernelext.model import Check, Finding, Kernel, Node, Run, Stage, Trace
    from kernelext.model.bench import Bench
    from kernelext.model.diff import Diff
    from kernelext.model.op import Op
    from kernelext.model.refs import Refs
    from kernelext.model.sparse.layout import Layout
    from kernelext.support.errors import Unavailable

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
# Any other public class is in `model`, and every function is in `api`.
_MODULES = {
    "Bench": "model.bench",
    "Diff": "model.diff",
    "Layout": "model.sparse.layout",
    "Op": "model.op",
    "Refs": "model.refs",
    "Unavailable": "support.errors",
}


slots.views = lambda: importlib.import_module("kernelext.views.registry")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `%load_ext` and the helper process start fast."""
    if name not in __all__:
        raise AttributeError(f"module 'kernelext' has no attribute {name!r}")
    module = _MODULES.get(name, "model" if name[0].isupper() else "api")
    return getattr(importlib.import_module(f"kernelext.{module}"), name)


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
