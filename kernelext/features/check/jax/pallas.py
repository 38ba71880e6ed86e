"""This module traces a cell for one target, and reports on the Pallas kernels that it calls."""

import contextlib
import io
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.backends.jax.as_target import Questions
from kernelext.backends.jax.capture import capture
from kernelext.backends.jax.looks import Looks
from kernelext.backends.jax.pallas import has_kernels, with_own_lines
from kernelext.backends.jax.staging import NEEDS_VALUE, Staged
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.features.check.jax.emulation import Emulation
from kernelext.features.refs.hazards import Fault
from kernelext.features.refs.tape import Stop
from kernelext.model import CheckRow, Finding
from kernelext.model.source import CELL
from kernelext.support.wording import clip
from kernelext.targets.table import Target


def may_be_used(program: Program) -> bool:
    return "jax.experimental.pallas" in sys.modules or "pallas" in program.text.code


@dataclass
class Trial:
    """A Trial is a cell that is traced as for a target, with its kernels run when it looks."""

    program: Program
    sources: Sources
    target: Target
    emulation: Emulation
    looked: bool = False  # whether the cell needed values while it was traced

    def trace(self, request: Request) -> tuple[Staged, tuple[Finding, ...]]:
        printed = io.StringIO()
        try:
            try:
                return self._capture(request, printed, early=False)
            except NEEDS_VALUE as error:
                # A test may work out what it expects, in NumPy, before it calls the kernel.
                try:
                    traced = self._capture(request, again := io.StringIO(), early=True)
                except Exception:
                    if not (self.emulation.launches or self.emulation.kernel):
                        raise error from None
                    printed = again
                    raise
                if not has_kernels(traced[0].jaxpr):
                    raise
                printed = again
                return traced
        finally:
            print(printed.getvalue(), end="")

    def _capture(
        self, request: Request, printed: io.StringIO, early: bool
    ) -> tuple[Staged, tuple[Finding, ...]]:
        self.emulation.launches = 0
        looks = Looks(self.emulation.evaluate, prints=True, early=early)
        questions = None if self.target.attached else Questions(self.target)
        with contextlib.redirect_stdout(printed), with_own_lines():
            staged, findings = capture(self.program, request, True, questions, looks)
        # A kernel's `out_shape` is a ShapeDtypeStruct, which lets a trace end early.
        shapes = (isinstance(found.value, jax.ShapeDtypeStruct) for found in staged.inputs)
        if looks.refused and not any(shapes):
            raise looks.refused
        self.looked = bool(looks.lines)
        findings += tuple(hooks.KERNEL_LINES.findings() if has_kernels(staged.jaxpr) else ())
        return staged, tuple(f for f in findings if not (self.looked and f.kind == "no_outputs"))

    def run(self, staged: Staged, arguments: list[Any]) -> CheckRow:
        """Run the whole cell, and return the row for kernels that have no fault."""
        emulation = self.emulation
        emulation.remembers = False
        emulation.launches = 0  # those that the cell looked at are counted again here
        with contextlib.redirect_stdout(io.StringIO()) if self.looked else contextlib.nullcontext():
            emulation.evaluate(staged.jaxpr, arguments)
        names = [f"`{name}`" for name in emulation.names]
        if not names:
            message = " ".join(emulation.notes) or "These inputs lead to no Pallas kernel."
            return CheckRow(self.target.name, "unavailable", message=message)
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        has, its = ("They have", "their") if names[1:] else ("It has", "its")
        message = (
            f"{listed} ran in emulation{' with no fault' * emulation.is_watched}. {has} no eager "
            f"form, so only the cell's own assertions say whether {its} values are right."
        )
        return self._row("match", None, " ".join([message, *emulation.notes]))

    def stopped(self, stop: Stop) -> CheckRow:
        line = next((p.line for p in reversed(stop.places) if p.source == CELL), None)
        last = stop.places[-1] if stop.places else None
        where = ""
        if last and last.source != CELL:
            where = f" ({self.sources.shown()[last.source].label}, line {last.line})"
        kernel = f"`{self.emulation.kernel}`" if self.emulation.kernel else "The cell"
        if isinstance(stop, Fault):
            self.emulation.launches += 1
            return self._row("undefined", line, f"In {kernel}{where}, {stop}")
        message = f"{kernel}{where} can't be checked: {stop}"
        return CheckRow(self.target.name, "unavailable", line=line, message=message)

    def has_failed(self, error: AssertionError) -> bool:
        """Say whether this is the cell's own assertion, after a kernel has run."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return bool(self.emulation.launches) and package not in ("jax", "jaxlib", "kernelext")

    def failed(self, error: AssertionError) -> CheckRow:
        said = [line.strip() for line in str(error).splitlines() if line.strip()]
        kept = said[:1] + [line for line in said[1:] if line.startswith(("Mismatched", "Max abs"))]
        detail = "".join(f" {clip(line, 200).rstrip('.')}." for line in kept)
        message = f"The cell's own assertion fails on the values from emulation.{detail}"
        line = self.program.line_of(error)
        return self._row("mismatch", line, " ".join([message, *self.emulation.notes]))

    def _row(self, status: str, line: int | None, message: str) -> CheckRow:
        launches, names = self.emulation.launches, tuple(self.emulation.names)
        return CheckRow(
            self.target.name, status, True, launches, line=line, message=message, own_kernels=names
        )
