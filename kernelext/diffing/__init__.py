"""`%irdiff`: two traces to a `Diff`. Imports no framework."""

import os
from collections.abc import Sequence
from typing import Any

import kernelext
from kernelext import progress
from kernelext.diffing import kernels as kernel_pairs
from kernelext.diffing.dataflow import graph_of
from kernelext.diffing.operations import Comparison
from kernelext.errors import Unavailable, UsageError, unknown
from kernelext.model import Finding, Kernel, Stage, Trace
from kernelext.model.costs import Costs
from kernelext.model.diff import Diff, Side

MOST_OPERATIONS = 200_000  # in either trace

_BACKWARD = "aten_backward"


def irdiff(
    a: Any,
    b: Any,
    *,
    stage: str | None = None,
    kernels: bool = True,
    text: bool = False,
    labels: Sequence[str] = ("before", "after"),
    **flags: Any,
) -> Diff:
    """Compare two traces, results that hold one, or saved files.

    `stage` names a later stage to compare. With `kernels=False` no kernel is generated.
    """
    for flag in flags:
        raise unknown("flag", flag, ("stage", "kernels", "text", "labels"))
    if isinstance(labels, str) or len(labels) != 2:
        raise UsageError(f"labels is a name for each of the two traces, not {labels!r}.")
    traces = _trace(a, labels[0]), _trace(b, labels[1])
    first = _first_stage(traces)
    for trace in traces:
        _refuse_if_large(trace.stages[first])
    chosen = _chosen(traces, labels, stage) if stage not in (None, first) else None
    gathered = [_Gathered(t, label, kernels) for t, label in zip(traces, labels, strict=True)]

    stages = [[trace.stages[first]] for trace in traces]
    if stage is None and None not in (backward := [each.backward() for each in gathered]):
        stages = [own + (more or []) for own, more in zip(stages, backward, strict=True)]
    comparison = _compare(traces, stages)
    operations = comparison.pairs()

    paired = None
    if None not in (found := [each.kernels() for each in gathered]):
        progress.step("Comparing kernels")
        firsts = [
            pair
            for pair in operations
            if first != "fx" or not pair.latest.op.startswith("aten.") or not pair.latest.backward
        ]
        paired = kernel_pairs.compare(found[0] or (), found[1] or (), firsts)
    if has_graph := chosen and any(each.nodes or each.terminals for each in chosen):
        stages = [[each] for each in chosen or ()]
        comparison = _compare(traces, stages)
        operations = comparison.pairs()
    before, after = map(_Gathered.side, gathered, stages)
    findings = [*_breaks(*traces), *comparison.findings(), *gathered[0].findings]
    findings += gathered[1].findings
    names = tuple(dict.fromkeys(each.name for own in stages for each in own))
    texts = None if has_graph else chosen
    return Diff(
        before, after, names, operations, paired, tuple(dict.fromkeys(findings)), texts, text
    )


def _trace(value: Any, label: str) -> Trace:
    if isinstance(value, str | os.PathLike):
        return kernelext.load(value)
    trace = value if isinstance(value, Trace) else getattr(value, "trace", None)
    if isinstance(trace, Trace):
        return trace
    if isinstance(value, kernelext.Bench):
        raise UsageError(f"`{label}` is a Bench with no profile, so it holds no trace.")
    raise UsageError(
        f"`{label}` is of type {type(value).__name__}, not a trace or a saved file's path. "
        "Make one with %%trace -o NAME."
    )


def _first_stage(traces: Sequence[Trace]) -> str:
    ours, theirs = (next(iter(trace.stages)) for trace in traces)
    if ours != theirs:
        kinds = (f"{t.framework}'s {next(iter(t.stages))}" for t in traces)
        raise UsageError(
            f"Can't compare {' with '.join(kinds)}: they have no operations in common."
        )
    return ours


def _chosen(traces: Sequence[Trace], labels: Sequence[str], name: str) -> tuple[Stage, Stage]:
    for trace, label, other in zip(traces, labels, traces[::-1], strict=True):
        if name not in trace.stages and name in other.stages:
            raise UsageError(f"`{label}` has no stage {name!r}. It has: {', '.join(trace.stages)}.")
        if name not in trace.stages:
            raise unknown("stage", str(name), trace.stages)
    return traces[0].stages[name], traces[1].stages[name]


def _refuse_if_large(stage: Stage) -> None:
    if len(stage.nodes) > MOST_OPERATIONS:
        raise Unavailable(
            f"This {stage.name} has {len(stage.nodes):,} operations; "
            f"at most {MOST_OPERATIONS:,} are compared."
        )


def _compare(traces: Sequence[Trace], stages: Sequence[list[Stage]]) -> Comparison:
    for stage in (*stages[0], *stages[1]):
        _refuse_if_large(stage)
    progress.step("Aligning operations")
    return Comparison(
        *(graph_of(own, t.inputs, t.sources) for t, own in zip(traces, stages, strict=True))
    )


def _breaks(before: Trace, after: Trace) -> list[Finding]:
    old, new = (sum(f.kind == "graph_break" for f in t.findings) for t in (before, after))
    return [Finding("graph_break", None, f"Graph breaks went {old} → {new}.")] * (old != new)


class _Gathered:
    """What a trace has or can compute, with a finding for whatever it can't."""

    def __init__(self, trace: Trace, label: str, generate: bool) -> None:
        self._trace, self._label, self._generate = trace, label, generate
        self.findings: list[Finding] = []

    def backward(self) -> list[Stage] | None:
        """PyTorch's first stage leaves the backward pass out."""
        stages = self._trace.stages
        if _BACKWARD not in stages:
            return []
        ready = _BACKWARD in stages.computed or self._trace.has_kernels
        return self._get("the backward pass", ready, lambda: [stages[_BACKWARD]])

    def kernels(self) -> tuple[Kernel, ...] | None:
        return self._get("kernels", self._trace.has_kernels, lambda: self._trace.kernels)

    def costs(self) -> Costs | None:
        trace = self._trace
        # PyTorch's are counted on the ATen graphs, which come with the kernels.
        ready = trace.framework != "torch" or "aten" in trace.stages.computed or trace.has_kernels
        costs = self._get("FLOPs and bytes", ready or "costs" in vars(trace), lambda: trace.costs)
        if costs and costs.uncounted:
            message = f"The FLOPs of `{self._label}` leave out {', '.join(costs.uncounted)}."
            self.findings.append(Finding("approximate", None, message))
        return costs

    def side(self, stages: list[Stage]) -> Side:
        trace, costs = self._trace, self.costs()
        launches = moved = None
        if trace.has_kernels:
            launches = sum(kernel.calls for kernel in trace.kernels)
            sizes = [(k.calls, n) for k in trace.kernels for n in (k.bytes_read, k.bytes_written)]
            if all(n is not None for _, n in sizes):
                moved = sum(calls * (n or 0) for calls, n in sizes)
        return Side(
            self._label,
            trace.target,
            trace.target_title,
            trace.attached,
            sum(len(stage.nodes) for stage in stages),
            costs.flops if costs else None,
            costs.nbytes if costs else None,
            launches,
            moved,
            trace.times.total if trace.times else None,
            trace.sources,
        )

    def _get(self, what: str, ready: bool, compute: Any) -> Any:
        if not ready and not self._generate:
            self.findings.append(Finding("skipped", None, f"Not compared, as asked: {what}."))
            return None
        try:
            return compute()
        except Unavailable as error:
            message = f"Can't compare {what} of `{self._label}`. {error}"
            self.findings.append(Finding("unavailable", None, message))
            return None
