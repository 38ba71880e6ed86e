"""`%%bench` times a cell on each device, eager against compiled, and profiles its kernels."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.features.bench import attribution, sampling
from kernelext.features.bench.subject import Cell, ProfiledRun
from kernelext.features.bench.sweep import Sweep
from kernelext.model import Finding, Trace
from kernelext.model.bench import Bench, BenchRow, Profile
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.targets import devices

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED", re.IGNORECASE)


def bench(
    program: Program,
    request: Request,
    device: str | Iterable[str] | None,
    sweep: str | dict[str, Any] | None,
    text: bool,
) -> Bench:
    __tracebackhide__ = True
    asked, swept = _device_names(device), Sweep.parse(sweep, program)
    results = _Results(is_sweep=len(swept.values) > 1)
    try:
        for at, value in enumerate(swept.values, 1):
            with swept.set_to(value, program):
                name = framework.choose(program)
                make = importlib.import_module(f"kernelext.features.bench.{name}").Cell
                for each in dict.fromkeys(devices.resolve(d, name) for d in asked) or [None]:
                    where = each or devices.resolve(None, name)
                    with results.surviving(
                        sampling.describe("the cell", where, swept.name, value), program
                    ):
                        cell = make(program, request, each)
                        results.add(cell, swept, value, profiled=at == len(swept.values))
        if results.errors and not results.rows:
            raise results.errors[0]
    except BaseException as error:
        program.trim_traceback(error)
        raise
    findings = tuple(dict.fromkeys([*results.findings, *sampling.doubts(results.rows, swept.name)]))
    if not results.rows:
        raise Unavailable(f"Nothing could be timed. {findings[0].message}")
    for trace in results.traces:
        trace.as_text, trace.opens_on = text, "kernels"
    traces, profiles = tuple(results.traces), tuple(results.profiles)
    return Bench(name, tuple(results.rows), findings, traces, profiles, swept.name, text)


def _device_names(device: str | Iterable[str] | None) -> list[str]:
    given = device if isinstance(device, list | tuple) else [device] * (device is not None)
    names = [name.strip() for each in given for name in str(each).split(",")]
    for name in names:
        devices.check(name)
        if name.startswith("lazy"):
            raise UsageError("The lazy device has no eager mode to compare. Use %%run_on lazy.")
    return names


@dataclasses.dataclass
class _Results:
    is_sweep: bool
    errors: list[Exception] = dataclasses.field(default_factory=list)
    rows: list[BenchRow] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    traces: list[Trace] = dataclasses.field(default_factory=list)
    profiles: list[Profile] = dataclasses.field(default_factory=list)

    def add(self, cell: Cell, swept: Sweep, value: Any, profiled: bool) -> None:
        for mode in ("eager", "compiled"):
            what = sampling.describe(mode, cell.device, swept.name, value)
            runs: list[ProfiledRun] = []
            with self.surviving(what, cell.program):
                with cell.subject(mode) as subject:
                    row = sampling.measure(subject, mode, cell.device, what, self.findings)
                    self.rows.append(dataclasses.replace(row, value=value))
                    if profiled and mode == "compiled":
                        runs = sampling.profile(subject, row, self.findings)
                if profiled and mode == "compiled":
                    self._explain(cell, runs)
        self.findings += cell.findings

    @contextlib.contextmanager
    def surviving(self, what: str, program: Program) -> Iterator[None]:
        """Make a finding of what doesn't fit, compile or run, as another mode or size may work."""
        try:
            yield
        except Unavailable as reason:
            self.findings.append(Finding("unavailable", None, f"{what}: {reason}"))
        except Exception as error:
            line, lacks = program.line_of(error), _NO_MEMORY.search(str(error))
            if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and lacks):
                message = f"{what} ran out of memory, so try smaller inputs. {first_line(error)}"
                self.findings.append(Finding("out_of_memory", line, message))
            elif self.is_sweep and line is not None:  # the cell's own
                self.findings.append(Finding("error", line, f"{what} raised {first_line(error)}"))
                self.errors = self.errors or [error]
            else:
                raise

    def _explain(self, cell: Cell, runs: list[ProfiledRun]) -> None:
        self.traces.append(trace := cell.trace())
        if trace.target != "cpu" and trace.kernels:
            self.rows[-1] = dataclasses.replace(self.rows[-1], estimate=trace.ready_estimate())
        if not runs or not trace.kernels:
            return
        profile = attribution.join(trace, cell.launch_order(trace), runs, cell.device)
        self.findings += attribution.gaps(profile, self.rows[-1])
        if self.rows[-1].execution is None:
            execution = self.rows[-1].median * (1 - profile.unattributed / profile.total)
            self.rows[-1] = dataclasses.replace(self.rows[-1], execution=execution)
        self.profiles.append(profile)
        progress.step(f"Measuring the peaks of {cell.device}")
        self.profiles[-1] = dataclasses.replace(profile, peaks=cell.peaks())
