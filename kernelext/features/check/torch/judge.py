"""This module compares what a target's kernels gave for one call with what eager gives."""

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Any

import torch

from kernelext.analysis.compare import Tolerance, Verdict, compare
from kernelext.backends.torch.on_target import autocast
from kernelext.backends.torch.on_target.dispatch import Dispatch
from kernelext.backends.torch.on_target.target import as_target, device
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.reference import Eager
from kernelext.features.check.torch.tensors import CPU, STAND_INS, to_array
from kernelext.features.check.torch.trial import Key
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

if TYPE_CHECKING:
    from kernelext.features.check.torch.helper.kernels import Outcome


def judge(
    call: Call, outcome: "Outcome", target: Target, tolerance: Tolerance
) -> tuple[dict[Key, Verdict], str | None]:
    """Judge arrays up to the first wrong one. Also return why float64 failed, if it did."""
    with contextlib.ExitStack() as stack:
        if target.card:  # stand-ins get the card's casts and operators, and the CPU's arithmetic
            stack.enter_context(as_target(target))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(Dispatch(device(target), at_once=True).active())
        stack.enter_context(autocast.applied_to(target.device_type))
        return _verdicts(call, outcome, target, tolerance)


def _verdicts(
    call: Call, outcome: "Outcome", target: Target, tolerance: Tolerance
) -> tuple[dict[Key, Verdict], str | None]:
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
    interpreter = torch.fx.Interpreter(call.module)
    interpreter.extra_traceback = False
    # The cell's own run has given any warnings.
    with warnings.catch_warnings(action="ignore"), call.graph.package.settings.modes():
        return call.trial.run(interpreter.run, STAND_INS if target.card else CPU, convert)
