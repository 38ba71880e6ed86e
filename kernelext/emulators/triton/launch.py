"""The notebook calls this module, in the helper process, to launch a hand-written Triton kernel."""

import contextlib
import io
import math
from typing import Any

import numpy as np

from kernelext.backends.torch.triton.call import Call, KernelError, Outcome, Place, Pointer
from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import front_end, places
from kernelext.emulators.triton.builder import WAITING, Builder
from kernelext.emulators.triton.checks import Checking
from kernelext.emulators.triton.interpreter import private_names
from kernelext.emulators.triton.pace import Pace
from kernelext.emulators.triton.races import Watched
from kernelext.emulators.triton.rules import Rules
from kernelext.support.errors import first_line
from kernelext.targets.table import Target

_MOST_PRINTED = 100_000  # characters
_WAITS = (
    "waits here for what no earlier program did. Is a lock never released? Programs run here one "
    "after another, so one can't wait for a later one"
)


def warm() -> None:
    """Do nothing but import this module, so that the first launch needn't."""


def prepare(call: Call, target: Target) -> dict[Place, str]:
    """Raise if Triton would refuse this launch, and return any warnings."""
    with private_names():
        return front_end.read(call, target)


def run(
    call: Call, target: Target, storages: list[np.ndarray], checks: bool, limit: float
) -> Outcome:
    """Run a launch on its storages, which are this process's own copies."""
    for at, storage in enumerate(storages):
        storage.flags.writeable = at in call.written
    written = {at: storages[at] for at in call.written}
    watched = Watched(list(written.values()))
    builder = Checking(watched) if checks else Builder()
    pace, program = Pace(call.name, limit), ""
    rules, printed = Rules(builder, pace), io.StringIO()
    with private_names():
        front_end.read(call, target)
        kernel = front_end.specialize(call, target)

    def memory_of(tensor: Pointer) -> tuple[Any, ...]:
        return storages[tensor.storage], tensor.data_ptr(), tensor.layout if checks else None

    grid = (*call.grid, 1, 1)[:3]
    try:
        with rules.interpreting(), contextlib.redirect_stdout(printed):
            function, jit = rules.callee(kernel.source.fn), kernel.source.fn
            arguments = {
                name: rules.argument(name, kernel.arguments[name], kind, memory_of)
                for name, kind in zip(jit.arg_names, kernel.source.signature.values(), strict=True)
            }
            builder.set_grid_dim(*grid)
            count = math.prod(grid)
            for number in pace.over(range(count), count, "programs"):
                # x runs fastest, so a program that looks back finds those before it finished.
                ids = number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])
                program = str(ids[: len(call.grid)] if call.grid[1:] else number)
                builder.set_grid_idx(*ids)
                builder.stop_waiting()
                if isinstance(builder, Checking):
                    watched.order.begin(program)
                    builder.masked.clear()
                function(**arguments)
    except KernelError:
        raise
    except Exception as error:
        raise _explained(error, program, printed.getvalue()) from None
    return Outcome(written, _clipped(printed.getvalue()), watched.warnings)


def _explained(error: Exception, program: str, printed: str) -> KernelError:
    if isinstance(error, Fault):
        kind, failed = error.kind, "fails this assertion: " * (error.kind == "assertion")
        message = f"Program {program} {failed}{error.message.removesuffix('.')}."
    elif str(error) == WAITING:
        kind, message = "unsupported", f"Program {program} {_WAITS}."
    elif isinstance(error, AssertionError) and "aligned" in str(error):
        kind, message = "undefined", f"Program {program} misuses a descriptor: its {error}."
    else:
        what = error if isinstance(error, NotImplementedError) else f"this: {first_line(error)}"
        kind, message = "unsupported", f"The interpreter can't run {str(what).removesuffix('.')}."
    return KernelError(kind, message, places.of(error), printed=_clipped(printed))


def _clipped(printed: str) -> str:
    more = len(printed) - _MOST_PRINTED
    return (
        printed if more <= 0 else f"{printed[:_MOST_PRINTED]}\n... and {more:,} more characters\n"
    )
