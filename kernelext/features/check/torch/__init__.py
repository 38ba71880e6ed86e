"""This module checks a PyTorch cell by running it eagerly once, and replaying each graph."""

from typing import TYPE_CHECKING

from kernelext import worker
from kernelext.backends.torch import hooks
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
    from kernelext.features.check import Plan


def check(
    program: Program, request: Request, plan: "Plan", sources: Sources
) -> tuple[list[CheckRow], list[Finding]]:
    for label, tensor in Reach.of(program).arrays["torch"].values():
        if tensor.is_meta:
            raise UsageError(f"A check needs values, and `{label}` is a meta tensor.")
    worker.helper.warm("kernelext.backends.torch.helper.generate:warm", table.TARGETS["cpu"])
    progress.step("Running the cell eagerly")

    from kernelext.backends.torch.capture import capture
    from kernelext.features.check.torch.record import MOST_CALLS, Recorder
    from kernelext.features.check.torch.replay import Replay

    hooks.CHECK.require()
    recorder = Recorder(request.grad)
    # Then random numbers come from eager's own operators, and not from inside a kernel.
    with hooks.inductor_config.patch(fallback_random=True):
        findings = capture(program, request, sources, recorder)[1]
    if recorder.skipped and not recorder.obstacle:
        message = (
            f"A graph is checked on its first {MOST_CALLS} calls with the shapes that it was "
            f"traced for. {recorder.skipped:,} other calls weren't checked."
        )
        findings.append(Finding("incomplete", None, message))
    rows = []
    for name in plan.targets_for("torch"):
        try:
            target = table.resolve(name, "torch")
            if target.kind == "tpu":
                raise Unavailable("Inductor has no TPU back end.")
            if recorder.obstacle or not recorder.calls:
                raise Unavailable(recorder.obstacle or "Nothing in this cell is compiled.")
        except Unavailable as reason:
            rows.append(CheckRow(name, "unavailable", message=str(reason)))
            continue
        # The user's own operators and autograd functions run again.
        with untouched(Reach.of(program)):
            replay = Replay(recorder.calls, target, plan)
            rows.append(replay.row())
        findings += replay.findings
    return rows, findings
