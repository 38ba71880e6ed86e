"""This module loads a Triton kernel from its text, and reads how Inductor would launch it."""

import functools
import linecache
import sys
import types
from collections.abc import Sequence
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.triton.candidates import Call, Candidate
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
    if (grid := _grid(tuner, config, sizes)) is None:
        return None
    threads = config.num_warps * tuner.device_props.warp_size
    return Call(grid, (threads,), candidates=len(tuner.configs), scalars=sizes)


def candidates(
    text: str, sizes: dict[str, int], is_only_call: bool, grid: tuple[int, ...] | None = None
) -> list[Candidate]:
    """List what a kernel's autotuner would time, given the integers that its first call passes."""
    hooks.PTX.require()
    tuner = autotuner(text)
    return [
        Candidate(
            _values(tuner, config),
            functools.partial(_job, tuner, config),
            FILENAME,
            grid or _grid(tuner, config, sizes),
            sizes if is_only_call else {},
        )
        for config in tuner.configs
    ]


def _values(tuner: Any, config: Any) -> dict[str, Any]:
    """Return what a configuration sets, or else the constants that the call passes."""
    constants = tuner.triton_meta["constants"]
    passed = (p.name for p in tuner.fn.params if p.is_constexpr and p.name in constants)
    values = config.kwargs or {name: constants[name] for name in passed}
    values = values | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    values |= {"maxnreg": config.maxnreg} if config.maxnreg else {}
    return values | ({"num_ctas": config.num_ctas} if config.num_ctas > 1 else {})


def _job(tuner: Any, config: Any) -> tuple[Any, Any, dict[str, Any]]:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    meta = tuner._create_compile_meta(config)
    program = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    gpu = GPUTarget(meta["device_type"], meta["cc"], tuner.device_props.warp_size)
    return program, gpu, tuner._create_compile_options(config, meta)


def _grid(tuner: Any, config: Any, sizes: dict[str, int]) -> tuple[int, ...] | None:
    try:
        grid = hooks.GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(
            sizes | config.kwargs
        )
    except NameError:  # a size depends on data
        return None
    return trimmed(grid)


def trimmed(grid: Sequence[int]) -> tuple[int, ...]:
    """Drop a grid's trailing ones."""
    while len(grid) > 1 and grid[-1] == 1:
        grid = grid[:-1]
    return tuple(grid)
