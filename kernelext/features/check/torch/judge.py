"""This module compares what a target's kernels gave for one call with what eager gives."""

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Any

import torch

from kernelext.analysis.compare import Tolerance, Verdict, compare
from kernelext.backends.torch import hooks
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.reference import Eager, OnTheCpu
from kernelext.features.check.torch.tensors import CPU, to_array
from kernelext.features.check.torch.trial import Key
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

if TYPE_CHECKING:
    from kernelext.features.check.torch.helper.kernels import Outcome


def judge(
    call: Call, outcome: "Outcome", target: Target, tolerance: Tolerance
) -> tuple[dict[Key, Verdict], str | None]:
    """Judge arrays up to the first wrong one. Also return why float64 failed, if it did."""
    originals = functools.cache(call.trial.inputs.unpack)
    try:
        eager = Eager(functools.partial(_run, call, target), lambda key: originals()[key[1]])
    except Exception as error:
        raise Unavailable(f"Eager can't run this on the CPU. {first_line(error)}") from error
    verdicts = {}
    for key in dict.fromkeys([*eager.values, *outcome.values]):
        if key in outcome.values:
            got = outcome.values[key]
        elif key[0] == "input":
            got = to_array(originals()[key[1]])
        else:
            got = to_array(torch.zeros_like(eager.values[key]))  # no gradient reached it
        if key in eager.values or key[0] == "input":
            verdicts[key] = compare(call.label(key), got, key, eager, tolerance)
            if verdicts[key].message:
                if outcome.draws != eager.draws:
                    raise Unavailable(
                        f"Not comparable: the cell is random, and {target.name} doesn't draw "
                        "the numbers that eager draws on the CPU."
                    )
                break
    return verdicts, eager.inexact


def _run(call: Call, target: Target, convert: Any) -> dict[Key, Any]:
    package = call.graph.package
    # Autocast for the target, or for the device that the cell ran on, applies to the reference.
    devices = {target.device_type, package.traced_on}
    interpreter = _Interpreter(call.module, devices)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the cell's run gave them
        stack.enter_context(package.settings.modes())
        for device in devices & package.settings.autocast.keys():
            stack.enter_context(torch.autocast("cpu", package.settings.autocast[device]))
        if package.traced_on != "cpu":
            stack.enter_context(OnTheCpu())
        return call.trial.run(interpreter.run, CPU, convert)


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: Any, devices: set[str]) -> None:
        super().__init__(module)
        self._devices, self.extra_traceback = devices, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is hooks._enter_autocast and args[0] in self._devices:
            args = ("cpu", args[1] or torch.get_autocast_dtype(args[0]), *args[2:])
        return target(*args, **kwargs)
