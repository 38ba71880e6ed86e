"""`%%check` runs each target's kernels on a cell's inputs, and compares them with eager."""

import importlib
from dataclasses import dataclass

from kernelext.analysis.compare import Tolerance
from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.model import Check, Finding
from kernelext.targets import devices

DEFAULT_LIMIT = 120.0


@dataclass(frozen=True)
class Plan:
    targets: tuple[str, ...]
    tolerance: Tolerance
    limit: float  # seconds of emulation for each target

    def targets_for(self, name: str) -> tuple[str, ...]:
        attached = devices.kinds(name)
        known = {"cpu": "cpu", "cuda": "cuda", "mps": "metal"}
        return self.targets or tuple(target for kind, target in known.items() if kind in attached)


def check(program: Program, request: Request, plan: Plan, as_text: bool) -> Check:
    __tracebackhide__ = True
    sources = Sources(program)
    try:
        name = framework.choose(program)
        checker = importlib.import_module(f"kernelext.features.check.{name}")
        rows, findings = checker.check(program, request, plan, sources)
    except BaseException as error:
        program.trim_traceback(error)
        raise
    failed = [row for row in rows if row.status != "match"]
    findings += [Finding(row.status, row.line, f"{row.target}: {row.message}") for row in failed]
    return Check(name, tuple(rows), tuple(dict.fromkeys(findings)), sources.shown(), as_text)
