"""Chooses what a view shows first, from what is already computed."""

from kernelext.model import Stage, Trace


def opening_tab(trace: Trace) -> str:
    """A stage's name or "kernels". If that one failed to compile, the first graph's name."""
    tab = trace.opens_on
    ready = trace.has_kernels if tab == "kernels" else tab in trace.stages.computed
    return tab if ready else first_graph(trace).name


def first_graph(trace: Trace) -> Stage:
    return trace.stages.computed[next(iter(trace.stages))]
