"""`%%run_on` runs a cell on a device, in whichever framework the cell uses."""

import importlib
from typing import Any

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.features import engine
from kernelext.model import Run
from kernelext.targets import devices

NOT_UNDONE = (
    "The cell had donated an array, so it can't be undone. What ran stays, as in a plain cell."
)


def run(program: Program, device: str | None, eager: bool, on: Any = None) -> tuple[Any, Run]:
    __tracebackhide__ = True
    if device is not None:
        devices.check(device)
    if on is not None:
        there: tuple[Any, Run] = engine.load().run(on, program, device, eager)
        return there
    try:
        name = framework.choose(program)
        runner = importlib.import_module(f"kernelext.features.run_on.{name}")
        # Where a JAX cell runs by default depends on whether it is sharded.
        chosen = device if name == "jax" else devices.resolve(device, name)
        result: tuple[Any, Run] = runner.run(program, chosen, eager)
    except BaseException as error:
        program.trim_traceback(error)
        raise
    return result
