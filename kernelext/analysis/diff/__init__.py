"""`%irdiff` compares two traces and gives a `Diff`. It imports no framework."""

import os
from collections.abc import Sequence
from typing import Any

from kernelext import saving
from kernelext.analysis.diff import listings
from kernelext.analysis.diff.dataflow import graph_of
from kernelext.analysis.diff.gathered import Gathered
from kernelext.analysis.diff.kernels import compare_kernels
from kernelext.analysis.diff.operations import Comparison
from kernelext.analysis.diff.text import compare_text
from kernelext.model import Finding, Stage, Trace
from kernelext.model.bench import Bench
from kernelext.model.diff import Diff, OperationPair, Text
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, unknown
from kernelext.support.garbage import uncollected

MOST_OPERATIONS = 200_000  # in either trace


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
    if any(_is_metal(trace) for trace in traces):
        return _of_metal(traces, labels, stage, kernels, text)
    first = _first_stage(traces)
    firsts = [[trace.stages[first]] for trace in traces]
    _refuse_if_large(firsts)
    is_compiled = stage in listings.COMPILED and not any(stage in t.stages for t in traces)
    is_own = stage is None or stage == first or is_compiled
    chosen = [] if is_own else _chosen(traces, labels, str(stage))
    old, new = (Gathered(t, label, kernels) for t, label in zip(traces, labels, strict=True))

    stages, lines = firsts, None
    if any(each.nodes or each.terminals for each in chosen):
        stages = [[each] for each in chosen]
    elif chosen:
        lines = _text(*chosen)
    elif stage is None and None not in (backward := [old.backward(), new.backward()]):
        stages = [own + (more or []) for own, more in zip(stages, backward, strict=True)]
    operations, findings = _compare(traces, stages)

    paired, ours, theirs = None, old.kernels(), new.kernels()
    if ours is not None and theirs is not None:
        origins = operations if stages == firsts else _compare(traces, firsts)[0]
        progress.step("Comparing kernels")
        paired = compare_kernels(ours, theirs, origins, [trace.times for trace in traces])
        if is_compiled:
            is_moved = traces[0].target != traces[1].target
            paired, lines = listings.compiled(paired, str(stage), is_moved)
        elif stage is None:
            lines = listings.edited(paired)
    sides = old.side(stages[0]), new.side(stages[1])
    findings = [*_breaks(*traces), *findings, *old.findings, *new.findings]
    findings += _noise((a, b), labels) if all(trace.times for trace in traces) else []
    names = tuple(dict.fromkeys(each.name for own in stages for each in own))
    return Diff(*sides, names, operations, paired, tuple(dict.fromkeys(findings)), lines, text)


def _text(before: Stage, after: Stage) -> Text:
    return Text(before, after, compare_text(before, after))


def _is_metal(trace: Trace) -> bool:
    return next(iter(trace.stages)) == "metal"


def _of_metal(
    traces: Sequence[Trace], labels: Sequence[str], stage: str | None, kernels: bool, text: bool
) -> Diff:
    """Compare a `%%metal` cell, which has kernels but no operations, with another or a trace."""
    if any(trace.target != "metal" for trace in traces):
        raise UsageError("A %%metal cell compares only with another, or with a trace for -t metal.")
    whole = (
        _chosen(traces, labels, stage or "metal") if stage or all(map(_is_metal, traces)) else []
    )
    old, new = (Gathered(t, label, kernels) for t, label in zip(traces, labels, strict=True))
    ours, theirs = old.kernels(), new.kernels()
    paired = None if ours is None or theirs is None else compare_kernels(ours, theirs, ())
    # The whole cell, since a kernel's own lines leave out the functions that it calls.
    lines = _text(*whole) if whole else listings.edited(paired or ())
    findings = tuple(dict.fromkeys([*old.findings, *new.findings]))
    return Diff(old.bare_side(), new.bare_side(), (), (), paired, findings, lines, text)


def _trace(value: Any, label: str) -> Trace:
    if isinstance(value, str | os.PathLike):
        return saving.load(value)
    trace = value if isinstance(value, Trace) else getattr(value, "trace", None)
    if isinstance(trace, Trace):
        return trace
    if isinstance(value, Bench):
        raise UsageError(
            f"`{label}` holds no trace, as its cell didn't compile. Its findings say why."
        )
    raise UsageError(
        f"`{label}` is of type {type(value).__name__}, not a trace or a saved file's path. "
        "Make one with %%trace -o NAME."
    )


def _first_stage(traces: Sequence[Trace]) -> str:
    ours, theirs = (next(iter(trace.stages)) for trace in traces)
    if ours != theirs:
        kinds = " with ".join(f"{t.framework}'s {next(iter(t.stages))}" for t in traces)
        raise UsageError(
            f"Can't compare {kinds}: they have no operations in common. Give two traces of the "
            "same kind."
        )
    return ours


def _chosen(traces: Sequence[Trace], labels: Sequence[str], name: str) -> list[Stage]:
    for trace, label, other in zip(traces, labels, traces[::-1], strict=True):
        if name not in trace.stages and name in other.stages:
            raise UsageError(f"`{label}` has no stage {name!r}. It has: {', '.join(trace.stages)}.")
        if name not in trace.stages:
            raise unknown("stage", str(name), trace.stages)
    return [trace.stages[name] for trace in traces]


def _refuse_if_large(stages: Sequence[list[Stage]]) -> None:
    for stage in stages[0] + stages[1]:
        if len(stage.nodes) > MOST_OPERATIONS:
            raise Unavailable(
                f"This {stage.name} has {len(stage.nodes):,} operations; "
                f"at most {MOST_OPERATIONS:,} are compared. Trace a smaller part, such as a layer."
            )


def _compare(
    traces: Sequence[Trace], stages: Sequence[list[Stage]]
) -> tuple[tuple[OperationPair, ...], list[Finding]]:
    _refuse_if_large(stages)
    progress.step("Aligning operations")
    with uncollected():
        graphs = (graph_of(own, t.inputs, t.sources) for t, own in zip(traces, stages, strict=True))
        comparison = Comparison(*graphs)
        return comparison.pairs(), list(comparison.findings())


def _noise(values: Sequence[Any], labels: Sequence[str]) -> list[Finding]:
    noisy = [
        f"`{label}`"
        for value, label in zip(values, labels, strict=True)
        if isinstance(value, Bench) and any(each.kind == "noise" for each in value.findings)
    ]
    message = (
        f"The timing of {' and of '.join(noisy)} was noisy, so a change in time may be chance. "
        "Time it again on a quiet machine."
    )
    return [Finding("noise", None, message)] * bool(noisy)


def _breaks(before: Trace, after: Trace) -> list[Finding]:
    old, new = (sum(f.kind == "graph_break" for f in t.findings) for t in (before, after))
    return [Finding("graph_break", None, f"Graph breaks went {old} → {new}.")] * (old != new)
