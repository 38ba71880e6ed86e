"""This module chooses what a trace's view shows first, from what is already computed."""

import collections
import dataclasses

from kernelext.model import Finding, Source, Stage, Trace
from kernelext.model.source import CELL
from kernelext.views.findings import without_repeats


def opening_tab(trace: Trace) -> str:
    """Return a stage's name or "kernels" or, if that failed to compile, the first graph's name."""
    tab = trace.opens_on
    ready = trace.has_kernels if tab == "kernels" else tab in trace.stages.computed
    return tab if ready else first_graph(trace).name


def first_graph(trace: Trace) -> Stage:
    return trace.stages.computed[next(iter(trace.stages))]


def shown_targets(trace: Trace) -> tuple[Trace, ...]:
    return (trace, *trace.beside)


def own_sources(trace: Trace) -> list[tuple[int, Source]]:
    """Return the user's own sources, with their indices. Only the explorer shows a package's."""
    return [(index, source) for index, source in enumerate(trace.sources) if not source.package]


def findings_by_line(trace: Trace) -> dict[int | None, list[Finding]]:
    """Return each finding once, under its line of the cell or else under None.

    A finding that holds for only some of the shown targets names them.
    """
    shown, numbers = shown_targets(trace), dict(trace.sources[CELL].lines)
    holders: dict[Finding, dict[str, None]] = {}
    for each in shown:
        for finding in without_repeats(each.findings):
            holders.setdefault(finding, {})[each.target] = None
    by_line = collections.defaultdict(list)
    for finding, names in holders.items():
        if len(names) != len(shown):
            finding = dataclasses.replace(finding, kind=f"{finding.kind} ({', '.join(names)})")
        by_line[finding.line if finding.line in numbers else None].append(finding)
    return by_line
