"""This module chooses what a trace's view shows first, from what is already computed."""

import dataclasses

from kernelext.model import Finding, Stage, Trace


def opening_tab(trace: Trace) -> str:
    """Return a stage's name or "kernels" or, if that failed to compile, the first graph's name."""
    tab = trace.opens_on
    ready = trace.has_kernels if tab == "kernels" else tab in trace.stages.computed
    return tab if ready else first_graph(trace).name


def first_graph(trace: Trace) -> Stage:
    return trace.stages.computed[next(iter(trace.stages))]


def shown_targets(trace: Trace) -> tuple[Trace, ...]:
    return (trace, *trace.beside)


def shown_findings(trace: Trace) -> list[Finding]:
    """Return each finding once. One that holds for only some of the shown targets names them."""
    shown = shown_targets(trace)
    holders: dict[Finding, dict[str, None]] = {}
    for each in shown:
        for finding in each.findings:
            holders.setdefault(finding, {})[each.target] = None
    return [
        finding
        if len(names) == len(shown)
        else dataclasses.replace(finding, kind=f"{finding.kind} ({', '.join(names)})")
        for finding, names in holders.items()
    ]
