"""This module loads a Triton kernel from its text, and reads how Inductor would launch it."""

import linecache
import sys
import types
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.triton.locations import FILENAME
from kernelext.model import Launch


def execute(text: str, filename: str) -> dict[str, Any]:
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)  # for triton.jit
    module = sys.modules["kernelext_triton"] = types.ModuleType("kernelext_triton")
    module.__file__ = filename
    # Nothing was tuned here, and to look that up Inductor would first hash all of torch's source.
    untuned = {"set_driver_to_gpu": lambda: None, "AutotuneCache.create": lambda *_: None}
    with hooks.TRITON.replacing(untuned):
        exec(compile(text, filename, "exec"), vars(module))
    return vars(module)


def autotuner(text: str) -> Any:
    """Return Inductor's autotuner for a kernel, with its candidate configurations uncompiled."""
    return next(
        value for value in execute(text, FILENAME).values() if hasattr(value, "triton_meta")
    )


def launch(text: str, arguments: list[Any]) -> Launch | None:
    """Return the launch that the wrapper's call makes, or None if a size depends on data."""
    tuner = autotuner(text)
    config = tuner.configs[0]
    extra = tuner.inductor_meta.get("extra_launcher_args", [])
    given = [*zip(tuner.triton_meta["signature"], arguments, strict=False)]
    given += zip(reversed(extra), reversed(arguments), strict=False)
    sizes = {name: value for name, value in given if type(value) is int}
    try:
        grid = hooks.GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(
            sizes | config.kwargs
        )
    except NameError:
        return None
    while len(grid) > 1 and grid[-1] == 1:
        grid = grid[:-1]
    threads = config.num_warps * tuner.device_props.warp_size
    return Launch(tuple(grid), (threads,), candidates=len(tuner.configs))
