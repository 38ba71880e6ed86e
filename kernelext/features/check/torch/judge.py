"""This module compares what a target's kernels gave for one call with what eager gives."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kernelext.analysis.compare import Tolerance, Verdict, compare
from kernelext.backends.torch.eager import triton
from kernelext.backends.torch.on_target import autocast
from kernelext.backends.torch.on_target.dispatch import Dispatch
from kernelext.backends.torch.on_target.target import as_target, device
from kernelext.features.check.torch.narrowed import Narrowed
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.reference import Eager
from kernelext.features.check.torch.tensors import CPU, STAND_INS, to_array
from kernelext.features.check.torch.trial import Key, Traits
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

if TYPE_CHECKING:
    from kernelext.features.check.torch.helper.kernels import Outcome


class Judgement(NamedTuple):
    verdicts: dict[Key, Verdict]  # up to the first wrong array
    inexact: str | None  # why float64 failed, if it did
    differences: list[str]  # a sentence on each that isn't one of values


def judge(call: Call, outcome: "Outcome", target: Target, tolerance: Tolerance) -> Judgement:
    with contextlib.ExitStack() as stack:
        if target.card:  # stand-ins get the card's casts and operators, and the CPU's arithmetic
            stack.enter_context(as_target(target))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(Dispatch(device(target), at_once=True).active())
        stack.enter_context(autocast.applied_to(target.device_type))
        stack.enter_context(triton.watching(launches := Narrowed(target)))
        return _verdicts(call, outcome, target, tolerance, launches)


def _verdicts(
    call: Call, outcome: "Outcome", target: Target, tolerance: Tolerance, launches: Narrowed
) -> Judgement:
    traits: dict[int, Traits] = {}
    originals = functools.cache(call.trial.inputs.unpack)
    try:
        eager = Eager(
            functools.partial(_run, call, target, traits, launches), lambda key: originals()[key[1]]
        )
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
    both = sorted(call.seen & traits.keys() & outcome.traits.keys())
    differences = [d for at in both for d in _differences(call, at, outcome.traits[at], traits[at])]
    return Judgement(verdicts, eager.inexact, differences)


def _differences(call: Call, at: int, ours: Traits, eager: Traits) -> Iterator[str]:
    def memory(key: Key | None) -> str:
        name = key and call.label(key).removesuffix(" (in place)")
        return f"is `{name}`'s own memory" if name else "has memory of its own"

    compiled = f"Compiled, `{call.outputs[at]}`"
    if ours.memory != eager.memory:
        yield (
            f"{compiled} {memory(ours.memory)}, and in eager it {memory(eager.memory)}. "
            "A later write in place has another effect."
        )
    if ours.strides != eager.strides and len(ours.strides) == len(eager.strides):
        yield (
            f"{compiled} has the strides {ours.strides}, and in eager {eager.strides}. "
            "A later `view` may fail."
        )
    if ours.requires_grad != eager.requires_grad:
        yield f"{compiled} has `requires_grad={ours.requires_grad}`, and in eager it doesn't."


def _run(
    call: Call, target: Target, traits: dict[int, Traits], launches: Narrowed, convert: Any
) -> dict[Key, Any]:
    launches.begin()
    interpreter = torch.fx.Interpreter(call.module)
    interpreter.extra_traceback = False
    # The cell's own run has given any warnings.
    with warnings.catch_warnings(action="ignore"), call.graph.package.settings.modes():
        place = STAND_INS if target.card else CPU
        return call.trial.run(interpreter.run, place, convert, None if convert else traits)
