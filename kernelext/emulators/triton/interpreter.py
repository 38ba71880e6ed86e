"""This module launches one of Inductor's Triton kernels on CPU tensors, in the helper process."""

import contextlib
import itertools
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import triton

from kernelext.backends.torch import hooks
from kernelext.backends.torch.triton import source
from kernelext.backends.torch.triton.locations import FILENAME
from kernelext.cell import framework
from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import blocks, memory
from kernelext.support.errors import first_line

_TESTED = "3.6 to 3.9"  # the releases of Triton that come with the tested releases of torch


class Interpreted:
    """This replaces a kernel in a wrapper. Use it under `compiling_for(target)`."""

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            with private_names():
                self._tuner = source.autotuner(text)
                self.name: str = self._tuner.inductor_meta["kernel_name"]
        except SyntaxError as error:
            raise Fault("invalid", error.msg, error.lineno) from error

    def run(self, *args: Any, stream: Any = None) -> None:
        try:
            with private_names():
                self._launch(args)
        except Fault as fault:
            raise Fault(fault.kind, fault.message, fault.line or _line(fault), self.name) from None
        except Exception as error:
            if _line(error) is None and not isinstance(error, NotImplementedError):
                raise
            # Triton also raises in this way when it would refuse to compile a line.
            what = error if isinstance(error, NotImplementedError) else f"this: {first_line(error)}"
            message = f"Triton's interpreter can't run {what}"
            raise Fault("unsupported", message, _line(error), self.name) from error

    def _launch(self, args: tuple[Any, ...]) -> None:
        # Imported here, so that a private name that it fails to import is reported like any other.
        from kernelext.emulators.triton import language

        values, grid = self._bind(args)
        rules = language.Language()
        with rules.interpreting():
            kernel = rules.callee(self._tuner.fn)
            names = self._tuner.fn.arg_names
            arguments = {name: self._argument(name, values[name], rules) for name in names}
            rules.builder.set_grid_dim(*grid)
            # x runs fastest, so a split scan finds the programs before it finished.
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                rules.builder.set_grid_idx(x, y, z)
                rules.builder.stop_waiting()
                kernel(**arguments)

    def _bind(self, args: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[int, int, int]]:
        """Return each parameter's value and the grid, as Inductor's launcher works them out."""
        tuner, config = self._tuner, self._tuner.configs[0]
        settings = {"num_warps": config.num_warps, "num_stages": config.num_stages, **config.kwargs}
        constants = settings | tuner.triton_meta["constants"] | config.kwargs
        built_in = {p.name for p in tuner.fn.params if p.is_constexpr or p.name in settings}
        names = [name for name in tuner.fn.arg_names if name not in built_in & constants.keys()]
        names += tuner.inductor_meta.get("extra_launcher_args", [])
        if len(args) != len(names):
            raise TypeError(f"{self.name} takes {len(names)} arguments, not {len(args)}")
        given = dict(zip(names, args, strict=True))
        sizes = {name: size for name, size in config.kwargs.items() if name.endswith("BLOCK")}
        sizes = blocks.enlarged(self._text, sizes, given)
        grid = hooks.GridExpr.from_meta(tuner.inductor_meta, settings | sizes)
        return given | constants | sizes, grid.eval_slow(given)

    def _argument(self, name: str, value: Any, rules: Any) -> Any:
        kind = self._tuner.triton_meta["signature"].get(name, "constexpr")
        if kind == "constexpr" or name in self._tuner.triton_meta["constants"]:
            return value
        if kind == "nvTmaDesc":
            raise NotImplementedError(f"an argument of type {kind}")

        def memory_of(tensor: Any) -> Any:
            if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
                raise TypeError(f"{name} of {self.name} must be a CPU tensor")
            return memory.of(tensor)

        return rules.argument(name, value, kind, memory_of)


@contextlib.contextmanager
def private_names() -> Iterator[None]:
    """Report a private name that Triton or Inductor has dropped as a limit of the emulator."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        message = (
            f"Triton's interpreter can't run this: {first_line(error).rstrip('.')}. This is triton "
            f"{triton.__version__} with {framework.installed_release('torch')}. "
            f"{framework.tested_releases('torch').rstrip('.')} and triton {_TESTED}."
        )
        raise Fault("unsupported", message, _line(error)) from error


def _line(error: Exception) -> int | None:
    """Return the last line of the kernel's own text that ran."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == FILENAME]
    return lines[-1] if lines else None
