"""This module makes the page for a PyTorch call that the user wrote."""

import ast
import contextlib
import functools
import sys
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.features.op.torch import registry, sample
from kernelext.features.op.torch.page import TARGET_OF, build, of_kernels, of_operator
from kernelext.features.trace import trace_program
from kernelext.model import Finding, Stage, Trace
from kernelext.model.op import Op
from kernelext.support.errors import Unavailable, UsageError


class _Recorder(hooks.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # None for a call on tensors that only Dynamo can describe.
        self.calls: list[tuple[Any, sample.Sample | None]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if registry.overload_of(op):
            plain = all(map(_is_plain, hooks.tree_leaves((args, kwargs))))
            self.calls.append((op, sample.of_call(op, args, kwargs) if plain else None))
        return op(*args, **kwargs)


def _is_plain(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    return not isinstance(value, torch.Tensor | torch.Generator | torch.UntypedStorage)


def page(program: Program, called: str) -> Op:
    __tracebackhide__ = True
    calls = _record(program)
    if not calls:
        raise UsageError("This calls no operator. Give %op a call: %op torch.softmax(x, -1)")
    names = set(called.split(".")[-2:])

    def rank(call: tuple[Any, Any]) -> tuple[bool, ...]:
        op = call[0]
        return op.overloadpacket.__name__ in names, op.namespace != "aten", not op.is_view

    op, described = max(reversed(calls), key=rank)
    if alone := described and registry.is_built_in(op):
        result = of_operator(op, described)
    else:  # the helper process can repeat this call only from a whole trace
        trace = trace_program(program, Request())
        code = described.code if described and len(calls) == 1 else ast.unparse(program.body[0])
        result = build(op, functools.partial(_stage, trace), code)
    result.own_call = True
    working = {other for other, _ in calls if not other.is_view} - {op}
    if others := sorted({str(other.overloadpacket) for other in working}):
        shown = f"only {op}" if alone else "all of it"
        message = f"This also calls {', '.join(others)}. The stages show {shown}."
        result.findings += (Finding("several", None, message),)
    return result


def _record(program: Program) -> list[tuple[Any, sample.Sample | None]]:
    """Record the operators called below autograd, where one such as `linear` is still whole."""
    __tracebackhide__ = True
    reach = Reach.of(program)
    function = program.for_inspection((), reach.helpers_use)
    # A compiled function must not see the recorder: Dynamo would remember it.
    has_dynamo = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if has_dynamo else contextlib.nullcontext()
    with eager, untouched(reach) as snapshot:
        snapshot.save_values()
        with torch.no_grad(), hooks._AutoDispatchBelowAutograd(), _Recorder() as recorder:
            function(*program.arguments(function))
    return list(recorder.calls)


def _stage(trace: Trace, name: str) -> Stage:
    if not trace.stages["fx"].nodes:
        why = next((finding.message for finding in trace.findings), "")
        raise Unavailable(f"Dynamo leaves this call uncompiled. {why}".strip())
    there = trace.on(TARGET_OF[name])
    return there.stages[name] if name == "aten" else of_kernels(name, there.kernels)
