"""See the graph and kernels that a JAX or PyTorch cell becomes: `%load_ext kernelext`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelext.api import (
        bench,
        check,
        clear_caches,
        fx,
        irdiff,
        jaxpr,
        kernels,
        lazy,
        load,
        metal,
        op,
        recompiles,
        refs,
        run_on,
        sparse,
        trace,
    )
    from kernelext.features.flags import devices
    from kernelext.model import Check, Finding, Kernel, Node, Run, Stage, Trace
    from kernelext.model.bench import Bench
    from kernelext.model.diff import Diff
    from kernelext.model.op import Op
    from kernelext.model.refs import Refs
    from kernelext.model.sparse.layout import Layout
    from kernelext.support.errors import Unavailable
    from kernelext.views.composed import show
    from kernelext.views.dashboard import dashboard

__version__ = "0.1.0"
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
# Any other type is in `model`, and any other function in `api`.
_HOMES = {
    "Bench": "model.bench",
    "Diff": "model.diff",
    "Layout": "model.sparse.layout",
    "Op": "model.op",
    "Refs": "model.refs",
    "Unavailable": "support.errors",
    "dashboard": "views.dashboard",
    "devices": "features.flags",
    "show": "views.composed",
}


def __getattr__(name: str) -> Any:
    # On first use, so that loading the extension and starting the helper stay quick.
    if name not in __all__:
        raise AttributeError(f"module 'kernelext' has no attribute {name!r}")
    home = _HOMES.get(name, "model" if name[0].isupper() else "api")
    return getattr(importlib.import_module(f"kernelext.{home}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from kernelext import magics

    magics.register(shell)


def unload_ipython_extension(shell: Any) -> None:
    from kernelext import magics
    from kernelext.features.dashboard.history import history

    magics.unregister(shell)
    if views := sys.modules.get("kernelext.views"):
        views.close_all()
    history.clear()  # after that, so that a dashboard's static twin keeps what it listed
    if worker := sys.modules.get("kernelext.worker"):
        worker.helper.stop()
