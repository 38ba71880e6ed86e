"""This module lists what an HLO module launches, in order, and how often each launch runs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelext.backends.jax.xla.costs import flops
from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module

CONTROL_FLOW = {"while", "conditional", "call"}
# These rename or arrange buffers, and launch nothing.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
FREE |= {"opt-barrier", "add-dependency", "partition-id", "replica-id", "async-update"}
FREE_CALL = re.compile(
    r"Sharding|SPMD|xla\.sdy|annotate_device|LayoutConstraint|AllocateBuffer|shape_assertion"
)


class Step(NamedTuple):
    instruction: Instruction
    computation: Computation
    runs: int | None  # None in a loop whose trips aren't known, and 0 in a branch not counted


def steps(module: Module, name: str, runs: int | None = 1) -> Iterator[Step]:
    """Yield a computation's steps. Of a conditional, only the branch with most FLOPs runs."""
    computation = module.computations[name]
    for each in computation.instructions.values():
        if each.opcode == "while":
            # A loop with a known count never runs its condition.
            (condition, body), count = _parts(each), trips(module, computation, each)
            yield from steps(module, condition, _times(runs, None if count is None else 0))
            yield from steps(module, body, _times(runs, count))
        elif each.opcode == "conditional":
            branches = [list(steps(module, callee)) for callee in each.callees]
            counted = max(branches, key=lambda branch: _weight(module, branch))
            for branch in branches:
                share = runs if branch is counted else 0
                yield from (step._replace(runs=_times(share, step.runs)) for step in branch)
        elif each.opcode == "call" and not is_small_call(each):
            yield from steps(module, each.callees[0], runs)
        elif not _is_free(each):
            yield Step(each, computation, runs)


def is_small_call(instruction: Instruction) -> bool:
    """Say whether this is a small loop, which XLA compiles for the CPU as one function."""
    return instruction.opcode == "call" and "xla_cpu_small_call" in instruction.attributes


def total_flops(module: Module, name: str) -> int | None:
    """Return a computation's FLOPs, or None if an operation's or a loop's count isn't known."""
    running = (step for step in steps(module, name) if step.runs != 0)
    counts = [_times(step.runs, step_flops(module, step)) for step in running]
    return None if None in counts else sum(filter(None, counts))


def step_flops(module: Module, step: Step) -> int | None:
    if is_small_call(step.instruction):
        return total_flops(module, step.instruction.callees[0])
    return flops(module, step.computation, step.instruction)


def trips(module: Module, computation: Computation, loop: Instruction) -> int | None:
    """Return a loop's trip count, which optimized HLO states and a scan's own HLO implies."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])
    condition, body = (module.computations[name] for name in _parts(loop))
    if (test := _root(condition)).opcode != "compare" or "direction=LT" not in test.attributes:
        return None
    counter, limit = _operands(condition, test)
    (start,), end = _operands(computation, loop), _root(body)
    if (at := _carried(condition, counter)) is None or {start.opcode, end.opcode} != {"tuple"}:
        return None
    if (step := _operands(body, end)[at]).opcode != "add":
        return None
    before, stride = _operands(body, step)
    first, last = _integer(_operands(computation, start)[at]), _integer(limit)
    if _carried(body, before) != at or _integer(stride) != 1 or first is None or last is None:
        return None
    return max(last - first, 0)


def _is_free(instruction: Instruction) -> bool:
    target = re.search(r'custom_call_target="(.*?)"', instruction.attributes)
    is_annotation = target and FREE_CALL.match(target[1])
    return bool(instruction.opcode in FREE or instruction.opcode.endswith("-done") or is_annotation)


def _times(a: int | None, b: int | None) -> int | None:
    return 0 if 0 in (a, b) else None if a is None or b is None else a * b


def _weight(module: Module, branch: list[Step]) -> tuple[int, int]:
    runs = [1 if step.runs is None else step.runs for step in branch]
    each = (step_flops(module, step) or 0 for step in branch)
    return sum(a * b for a, b in zip(runs, each, strict=True)), sum(runs)


def _parts(loop: Instruction) -> tuple[str, str]:
    named = dict(re.findall(r"(condition|body)=%([\w.\-$]+)", loop.attributes))
    return named["condition"], named["body"]


def _root(computation: Computation) -> Instruction:
    return next(each for each in computation.instructions.values() if each.is_root)


def _operands(computation: Computation, of: Instruction) -> list[Instruction]:
    return [computation.instructions[name] for name in of.operands]


def _carried(computation: Computation, value: Instruction) -> int | None:
    """Return the value's position in the loop's state, if it is a part of that."""
    if (
        value.opcode == "get-tuple-element"
        and _operands(computation, value)[0].opcode == "parameter"
    ):
        return int(re.findall(r"index=(\d+)", value.attributes)[0])
    return None


def _integer(value: Instruction) -> int | None:
    is_whole = value.opcode == "constant" and re.fullmatch(r"-?\d+", value.arguments)
    return int(value.arguments) if is_whole and "int" in value.values[0].dtype else None
