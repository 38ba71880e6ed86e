"""This module checks a PyTorch cell by running it eagerly once, and replaying each graph."""

import dataclasses
import functools
from typing import TYPE_CHECKING

from kernelext import worker
from kernelext.backends.torch import hooks
from kernelext.backends.torch.tracing import printing
from kernelext.backends.torch.triton import NEEDS_A_GPU
from kernelext.backends.torch.triton.portable import is_jit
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
    from kernelext.features.check.torch.whole import Plain

Cell = tuple[Program, Request, table.Target, Sources]

_ON_SPEED = ("host_sync", "promotion", "large_constant")  # findings that a check leaves out
_DYNAMO = (
    "No kernel is at fault: Dynamo's graphs already differ from the plain cell. Look for Python "
    "that Dynamo runs only while it traces, such as `random.shuffle`, or NumPy that it replaces."
)


def check(
    program: Program, request: Request, plan: "Plan", sources: Sources
) -> tuple[list[CheckRow], list[Finding]]:
    from kernelext.backends.torch.sharding.refusal import require_one_rank

    require_one_rank(program, request, "%%check")
    reach = Reach.of(program)
    for label, tensor in reach.arrays["torch"].values():
        if tensor.is_meta:
            raise UsageError(f"A check needs values, and `{label}` is a meta tensor.")
    progress.step("Running the cell eagerly")
    rows, findings, has_run = list[CheckRow](), list[Finding](), False
    names = list(plan.targets_for("torch"))
    # A Triton kernel runs only on a GPU, so that is the default target of a cell that has one.
    for_triton = ["cuda" if "cuda" in names else "h100"]
    if not plan.targets and any(is_jit(found.value) for found in reach.objects.values()):
        names = for_triton
    while names:
        name = names.pop(0)
        try:
            target = table.resolve(name, "torch")
            if target.kind == "tpu":
                raise Unavailable("Inductor has no TPU back end.")
            if target.device_type == "cuda" and not is_installed("triton"):
                raise Unavailable("Running these kernels needs Triton, which isn't installed.")
        except Unavailable as reason:
            rows.append(CheckRow(name, "unavailable", message=str(reason)))
            continue
        row, found = _checked((program, request, target, sources), plan, prints=not has_run)
        has_run = True
        if row.message.startswith(NEEDS_A_GPU) and not plan.targets:  # a package's kernel
            names = for_triton
        else:
            rows.append(row)
            findings += found
    return rows, findings


def _checked(cell: "Cell", plan: "Plan", prints: bool) -> tuple[CheckRow, list[Finding]]:
    worker.helper.warm("kernelext.backends.torch.helper.generate:warm", table.TARGETS["cpu"])
    from kernelext.backends.torch.capture import Capture
    from kernelext.backends.torch.eager import triton
    from kernelext.backends.torch.triton.call import KernelError
    from kernelext.backends.torch.triton.launcher import Launcher
    from kernelext.features.check.torch import whole, written
    from kernelext.features.check.torch.record import Recorder

    hooks.CHECK.require()
    program, request, target, _ = cell
    new = functools.partial(Launcher, target, target.device_type == "cuda", plan.limit)
    launcher, findings = new(), list[Finding]()
    recorder = Recorder(request.grad, launcher)
    try:
        # Then random numbers come from eager's own operators, and not from inside a kernel.
        with printing(prints), hooks.inductor_config.patch(fallback_random=True):
            tracing = Capture(*cell, launcher).run(recorder)
        findings += [each for each in tracing.findings if each.kind not in _ON_SPEED]
        findings += recorder.findings()
        for refusal in (finding for finding in findings if finding.kind == "unsupported"):
            row = CheckRow(target.name, "unavailable", line=refusal.line, message=refusal.message)
            return row, findings
        has_own, capture = bool(launcher.launched), functools.partial(Capture, *cell)
        plain, own = whole.Plain(capture, new, request.grad and has_own), None
        if has_own:  # such a cell asserts its values, and each assertion breaks the graph
            findings = [each for each in findings if each.kind != "graph_break"]
            own = written.check(plain, launcher, plan.tolerance, program, findings)
            if own.status != "match":
                return own, findings
        # The user's own operators may launch their kernels again.
        with triton.watching(Launcher(target, limit=plan.limit, has_gpu=launcher.has_gpu).launch):
            row = _row(program, tracing, recorder, plan, findings, has_own)
        row = _as_a_whole(row, recorder, plain, plan)
        return written.joined(row, own, tracing) if own else row, findings
    except KernelError as error:
        return written.failed(error, launcher, program), findings
    except AssertionError as error:
        written.note_candidates(error, launcher)
        raise


def _row(
    program: Program,
    tracing: "Tracing",
    recorder: "Recorder",
    plan: "Plan",
    findings: list[Finding],
    has_own_kernels: bool,
) -> CheckRow:
    from kernelext.features.check.torch.replay import Replay

    name = tracing.target.name
    if recorder.obstacle or not (recorder.calls or has_own_kernels):
        reason = recorder.obstacle or "Nothing in this cell is compiled."
        return CheckRow(name, "unavailable", message=reason)
    # The user's own operators and autograd functions run again.
    with untouched(Reach.of(program)):
        replay = Replay(recorder.calls, tracing.target, plan)
        row = replay.row(has_own_kernels)
    findings += replay.findings
    return row


def _as_a_whole(row: CheckRow, recorder: "Recorder", plain: "Plain", plan: "Plan") -> CheckRow:
    """Return the row, made a mismatch if the cell under Dynamo isn't the plain cell."""
    from kernelext.features.check.torch import whole

    is_comparable = recorder.whole and recorder.calls and not recorder.obstacle
    if not (is_comparable and row.status in ("match", "unavailable")):
        return row
    progress.step("Running the plain cell")
    if not (wrong := whole.difference(recorder.whole or {}, plain, plan.tolerance)):
        return row
    return dataclasses.replace(
        row,
        status="mismatch",
        max_abs_error=wrong.error,
        line=None,
        message=f"{wrong.message} {_DYNAMO}",
        mismatch=wrong.mismatch,
    )
