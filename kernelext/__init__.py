"""See the graph and kernels that a JAX or PyTorch cell becomes: `%load_ext kernelext`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelext.api import (
        check,
        devices,
        fx,
        jaxpr,
        kernels,
        lazy,
        metal,
        refs,
        run_on,
        sparse,
        trace,
    )
    from kernelext.atlas import op
    from kernelext.errors import Unavailable
    from kernelext.layouts.layout import Layout
    from kernelext.model import Check, Finding, Kernel, Node, Run, Stage, Trace
    from kernelext.model.bench import Bench
    from kernelext.model.op import Op
    from kernelext.model.refs import Refs
    from kernelext.recompiling import recompiles
    from kernelext.timing import bench

__version__ = "0.1.0"
__all__ = [
    "Bench",
    "Check",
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
    "devices",
    "fx",
    "jaxpr",
    "kernels",
    "lazy",
    "metal",
    "op",
    "recompiles",
    "refs",
    "run_on",
    "sparse",
    "trace",
]
_HOMES = {"Layout": "layouts.layout", "Unavailable": "errors", "op": "atlas"}
_HOMES |= {"Op": "model.op", "Refs": "model.refs", "Bench": "model.bench"}
_HOMES |= {"bench": "timing", "recompiles": "recompiling"}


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

    magics.unregister(shell)
    if views := sys.modules.get("kernelext.views"):
        views.close_all()
    if worker := sys.modules.get("kernelext.worker"):
        worker.helper.stop()
