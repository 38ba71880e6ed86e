"""This module replays a cell's recorded calls on one target, and makes that target's row."""

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kernelext.analysis.compare import ROUNDING, Verdict
from kernelext.emulators.fault import Fault
from kernelext.emulators.metal import cost as metal_cost
from kernelext.emulators.triton import cost as triton_cost
from kernelext.features.check.torch import locate, script
from kernelext.features.check.torch.judge import judge
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.runner import Runner, runner
from kernelext.model import CheckRow, Finding, Kernel, Origin
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError
from kernelext.targets.table import Target

if TYPE_CHECKING:
    from kernelext.features.check import Plan

_STATUS = {"undefined": "undefined", "assertion": "mismatch"}
_COSTS = {"metal": metal_cost, "triton": triton_cost}
_NO_ARRAY = "The compiled code outputs and changes no tensor, so there is nothing to compare."
_NO_KERNEL = "This launches no kernel on {}."
_ONLY_LIBRARY = (
    "This only calls {}'s libraries, which can't be emulated. It has no kernel to check."
)
_GENERATOR = "Both sides got eager's random numbers, so the kernels' own generator wasn't checked."
_DROPPED_CAST = (
    "Inductor drops a cast to a narrower float that is cast back. "
    "To keep it, set `torch._inductor.config.emulate_precision_casts = True`."
)


class Replay:
    def __init__(self, calls: list[Call], target: Target, plan: "Plan") -> None:
        self.findings: list[Finding] = []
        self._calls, self._target, self._plan = calls, target, plan
        self._row = CheckRow(target.name, "match", not target.attached)
        self._draws = False

    def row(self, has_own_kernels: bool = False) -> CheckRow:
        """With `has_own_kernels`, a row in which the graphs gave nothing to check still stands."""
        try:
            with runner(self._target) as running:
                self._prepare(running)
                for call in self._calls:
                    self._replay(running, call)
                    if self._row.kernel or self._row.status in ("mismatch", "undefined"):
                        text = script.write(call, self._row, self._target, self._plan.tolerance)
                        self._set(script=text)
                    if self._row.status != "match":
                        break
        except UsageError as reason:
            self._set(status="unavailable", message=str(reason))
        if self._row.status == "match":
            self._qualify(has_own_kernels)
        if self._row.status == "unavailable":
            self._set(max_abs_error=None, compared=())
        return self._row

    def _qualify(self, has_own_kernels: bool) -> None:
        """Say what a match leaves out, or withdraw it if nothing of the target's was compared."""
        row = self._row
        if not (row.compared or has_own_kernels):
            self._set(status="unavailable", message=_NO_ARRAY)
        elif row.emulated and not (row.kernels_run or has_own_kernels):
            message = _ONLY_LIBRARY if row.library_calls else _NO_KERNEL
            self._set(status="unavailable", message=message.format(row.target))
        elif self._draws:
            self._set(message=f"{row.message} {_GENERATOR}".strip())

    def _prepare(self, running: Runner) -> None:
        progress.step(f"Generating code for {self._target.name}")
        seconds = 0.0
        for call in self._calls:
            shapes = (getattr(x, "shape", ()) for x in call.trial.inputs.described)
            elements = max(map(math.prod, shapes), default=1)
            for generated in running.prepare(call):
                if obstacle := next(iter(generated.refusals), generated.failure):
                    found = call.graph.finding("unavailable", obstacle, generated)
                    self._set(line=found.line)
                    raise Unavailable(found.message)
                for kernel in generated.kernels if self._row.emulated else ():
                    if cost := _COSTS.get(kernel.language):
                        seconds += kernel.calls * cost.seconds(kernel, elements)
        if seconds > self._plan.limit:
            about = f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"
            raise Unavailable(
                f"Emulating this would take about {about} s, and the limit "
                f"is {self._plan.limit:g} s. Check a slice of the inputs, or pass "
                f"--limit {math.ceil(2 * seconds)}."
            )

    def _replay(self, running: Runner, call: Call) -> None:
        progress.step(f"Running the kernels for {self._target.name}")
        outcome = running.run(call)
        self._set(
            kernels_run=self._row.kernels_run + outcome.log.kernels_run,
            library_calls=self._row.library_calls + outcome.log.library_calls,
        )
        if outcome.fault:
            self._fault(call, outcome.fault, outcome.log.running)
            return
        progress.step("Comparing with eager")
        verdicts, inexact, differences = judge(call, outcome, self._target, self._plan.tolerance)
        self.findings += [Finding("differs", None, each) for each in differences]
        self._draws |= bool(outcome.draws)
        errors = [self._row.max_abs_error or 0.0, *(v.error for v in verdicts.values())]
        labels = dict.fromkeys([*self._row.compared, *map(call.label, verdicts)])
        self._set(max_abs_error=max(errors), compared=tuple(labels))
        if rounded := [call.label(key) for key, verdict in verdicts.items() if verdict.rounded]:
            self._set(message=ROUNDING.format(rounded[0]))
        for key, verdict in verdicts.items():
            if verdict.message:
                self._mismatch(running, call, key, verdict, inexact)
                return

    def _mismatch(
        self, running: Runner, call: Call, key: Any, verdict: Verdict, inexact: str | None
    ) -> None:
        note = f" There is no float64 reference: {inexact}" if inexact else ""
        note += f" {_DROPPED_CAST}" * verdict.drops_cast
        self._set(status="mismatch", mismatch=verdict.mismatch, message=verdict.message + note)
        try:
            kernel, tags = locate.culprit(running, call, key, self._plan.tolerance)
        except Unavailable as reason:
            message = f"{self._target.name}: the search for the first wrong kernel failed. {reason}"
            self.findings.append(Finding("incomplete", None, message))
            return
        self._blame(call.graph.origins[tag] for tag in tags)
        if kernel:
            lines = [n for n, found in kernel.links.items() if any(o.id in tags for o in found)]
            self._set(kernel=call.graph.with_origins(kernel), kernel_lines=tuple(sorted(lines)))

    def _fault(self, call: Call, fault: Fault, running: Kernel | None) -> None:
        status = _STATUS.get(fault.kind, "unavailable")
        self._set(status=status, message=fault.message)
        if running:
            if fault.kind == "invalid":
                self._set(message=f"Metal would refuse {running.name}. {fault.message}")
            kernel = call.graph.with_origins(running)
            self._blame(kernel.links.get(fault.line or 0) or reversed(kernel.origins))
            if fault.kind != "unsupported":  # which is no fault of the kernel
                self._set(kernel=kernel, kernel_lines=(fault.line,) if fault.line else ())

    def _blame(self, origins: Iterable[Origin]) -> None:
        found = Finding.about(self._row.status, origins, self._row.message)
        self._set(line=found.line, message=found.message)

    def _set(self, **fields: Any) -> None:
        self._row = dataclasses.replace(self._row, **fields)
