"""This module checks a PyTorch cell by running it eagerly once, and replaying each graph."""

import dataclasses
from typing import TYPE_CHECKING, Any

from kernelext import worker
from kernelext.backends.torch import hooks
from kernelext.backends.torch.tracing import printing
from kernelext.cell.framework import is_installed
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.cell.sources import Sources
from kernelext.model import CheckRow, Finding
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError
from kernelext.targets import table

if TYPE_CHECKING:
    from kernelext.backends.torch.parts import Tracing
    from kernelext.features.check import Plan
    from kernelext.features.check.torch.record import Recorder

_ON_SPEED = ("host_sync", "promotion", "large_constant")  # findings that a check leaves out
_DYNAMO = (
    "No kernel is at fault: Dynamo's graphs already differ from the plain cell. Look for Python "
    "that Dynamo runs only while it traces, such as `random.shuffle`, or NumPy that it replaces."
)


def check(
    program: Program, request: Request, plan: "Plan", sources: Sources
) -> tuple[list[CheckRow], list[Finding]]:
    for label, tensor in Reach.of(program).arrays["torch"].values():
        if tensor.is_meta:
            raise UsageError(f"A check needs values, and `{label}` is a meta tensor.")
    progress.step("Running the cell eagerly")
    rows, findings, has_run = [], list[Finding](), False
    for name in plan.targets_for("torch"):
        try:
            target = table.resolve(name, "torch")
            if target.kind == "tpu":
                raise Unavailable("Inductor has no TPU back end.")
            if target.device_type == "cuda" and not is_installed("triton"):
                raise Unavailable("Running these kernels needs Triton, which isn't installed.")
        except Unavailable as reason:
            rows.append(CheckRow(name, "unavailable", message=str(reason)))
            continue
        with printing(not has_run):
            tracing, recorder = _recorded(program, request, target, sources)
        has_run = True
        findings += [each for each in tracing.findings if each.kind not in _ON_SPEED]
        findings += recorder.findings()
        row = _row(program, tracing, recorder, plan, findings)
        rows.append(_as_a_whole(row, recorder, (program, request, target, sources), plan))
    return rows, findings


def _recorded(
    program: Program, request: Request, target: table.Target, sources: Sources
) -> "tuple[Tracing, Recorder]":
    worker.helper.warm("kernelext.backends.torch.helper.generate:warm", table.TARGETS["cpu"])
    from kernelext.backends.torch.capture import Capture
    from kernelext.features.check.torch.record import Recorder

    hooks.CHECK.require()
    recorder = Recorder(request.grad)
    # Then random numbers come from eager's own operators, and not from inside a kernel.
    with hooks.inductor_config.patch(fallback_random=True):
        return Capture(program, request, target, sources).run(recorder), recorder


def _row(
    program: Program,
    tracing: "Tracing",
    recorder: "Recorder",
    plan: "Plan",
    findings: list[Finding],
) -> CheckRow:
    from kernelext.features.check.torch.replay import Replay

    name = tracing.target.name
    for refusal in (finding for finding in tracing.findings if finding.kind == "unsupported"):
        return CheckRow(name, "unavailable", line=refusal.line, message=refusal.message)
    if recorder.obstacle or not recorder.calls:
        reason = recorder.obstacle or "Nothing in this cell is compiled."
        return CheckRow(name, "unavailable", message=reason)
    # The user's own operators and autograd functions run again.
    with untouched(Reach.of(program)):
        replay = Replay(recorder.calls, tracing.target, plan)
        row = replay.row()
    findings += replay.findings
    return row


def _as_a_whole(row: CheckRow, recorder: "Recorder", cell: Any, plan: "Plan") -> CheckRow:
    """Return the row, made a mismatch if the cell under Dynamo isn't the plain cell."""
    from kernelext.backends.torch.capture import Capture
    from kernelext.features.check.torch import whole

    is_comparable = recorder.whole and recorder.calls and not recorder.obstacle
    if not (is_comparable and row.status in ("match", "unavailable")):
        return row
    progress.step("Running the plain cell")
    if not (
        wrong := whole.difference(recorder.whole or {}, lambda: Capture(*cell), plan.tolerance)
    ):
        return row
    return dataclasses.replace(
        row,
        status="mismatch",
        max_abs_error=wrong.error,
        line=None,
        message=f"{wrong.message} {_DYNAMO}",
        mismatch=wrong.mismatch,
    )
