"""Loads a Triton kernel from its text, and reads how Inductor would launch it."""

import contextlib
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr

from kernelext.model import Launch
from kernelext.targets.triton.locations import FILENAME


@contextlib.contextmanager
def loaded(text: str) -> Iterator[Any]:
    """Inductor's autotuner for the kernel: its candidate configurations, none compiled."""
    with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
        path = Path(folder, FILENAME)  # triton.jit reads its source from a file
        path.write_text(text)
        module = types.ModuleType(path.stem)
        module.__file__ = str(path)
        with (
            _registered(module),
            mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        ):
            exec(compile(text, str(path), "exec"), vars(module))
            yield next(value for value in vars(module).values() if hasattr(value, "triton_meta"))


@contextlib.contextmanager
def _registered(module: types.ModuleType) -> Iterator[None]:
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        del sys.modules[module.__name__]


def launch(text: str, arguments: list[str]) -> Launch | None:
    """`arguments` are those of the wrapper's call. None if a size depends on data."""
    with loaded(text) as tuner:
        config = tuner.configs[0]
        names = [
            name
            for name, kind in tuner.triton_meta["signature"].items()
            if kind != "constexpr" or name in tuner.triton_meta["constants"]
        ]
        names += tuner.inductor_meta.get("extra_launcher_args", [])
        scope = {
            name: int(value)
            for name, value in zip(names, arguments, strict=False)
            if value.isdigit()
        }
        if extra := tuner.inductor_meta.get("extra_launcher_args"):
            scope |= {
                n: int(v)
                for n, v in zip(extra, arguments[-len(extra) :], strict=True)
                if v.isdigit()
            }
        try:
            grid = GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(
                {**scope, **config.kwargs}
            )
        except NameError:
            return None
        while len(grid) > 1 and grid[-1] == 1:
            grid = grid[:-1]
        threads = config.num_warps * tuner.device_props.warp_size
        return Launch(tuple(grid), (threads,), candidates=len(tuner.configs))
