"""What the explorer is sent: the model's JSON form with highlighting, colours and folds added."""

from dataclasses import asdict, replace

from kernelext.model import Kernel, Stage, Stages, Trace
from kernelext.model.costs import Costs
from kernelext.model.source import origin_ids
from kernelext.model.stage import Listing
from kernelext.support.garbage import uncollected
from kernelext.views.boilerplate import folds
from kernelext.views.colours import line_colours
from kernelext.views.highlight import Highlighter, language_of
from kernelext.views.sources import sources_payload
from kernelext.views.trace.launches import group_launches
from kernelext.views.trace.messages import Json, kernel_json, stage_json
from kernelext.views.trace.opening import first_graph, opening_tab, shown_targets
from kernelext.views.trace.regroup import rehomed

MOST_NODES = 250_000
_MOST_POINTS, _MOST_ALIVE = 240, 12


@uncollected()
def trace_payload(trace: Trace) -> Json:
    """What all targets share, once, and a column for each target that is shown."""
    return {
        "framework": trace.framework,
        "targets": trace.targets,
        "sources": sources_payload(trace.sources, line_colours(trace.origins)),
        "heat": trace.heat or None,
        "origins": [origin.places for origin in trace.origins],
        "graph": stage_payload(first_graph(trace)),
        "columns": [target_payload(each) for each in shown_targets(trace)],
    }


def target_payload(trace: Trace) -> Json:
    """Whatever is computed already, after the first stage."""
    return {
        "name": trace.target,
        "title": trace.target_title,
        "attached": trace.attached,
        "opens_on": opening_tab(trace),
        "findings": findings_payload(trace),
        "kernels": kernels_payload(trace.kernels) if trace.has_kernels else None,
        "stages": _stages(trace.stages, Highlighter(), first_graph(trace)),
        "times": trace.times and asdict(trace.times),
    }


def findings_payload(trace: Trace) -> list[Json]:
    return [asdict(finding) for finding in trace.findings]


@uncollected()
def stage_payload(
    stage: Stage, highlighter: Highlighter | None = None, first: Stage | None = None
) -> Json:
    """With the `first` stage, HLO gets its groups."""
    looks = _looks(stage, highlighter or Highlighter())
    if (size := len(stage.nodes)) > MOST_NODES:
        why = f"{size:,} operations are too many to draw: the limit is {MOST_NODES:,}. See Text."
        return {**stage_json(replace(stage, nodes=(), terminals=())), **looks, "refused": why}
    if first and stage.language == "hlo":
        stage = rehomed(stage, first)
    return {**stage_json(stage), **looks}


def kernels_payload(kernels: tuple[Kernel, ...]) -> list[Json]:
    highlighter = Highlighter()
    return [
        {**kernel_json(k), **_looks(k, highlighter), "stages": _stages(k.stages, highlighter)}
        for k in kernels
    ]


def kernel_graph_payload(trace: Trace) -> Json:
    if len(trace.kernel_graph.nodes) > MOST_NODES:
        return stage_payload(replace(trace.kernel_graph, text="", links={}))
    graph, launches = group_launches(trace.kernel_graph, trace.kernels, first_graph(trace))
    return {**stage_payload(graph), "launches": list(launches.items())}


def costs_payload(costs: Costs) -> Json:
    """The curve is thinned to the highest point of each stretch."""
    memory = costs.memory
    stride = len(memory.curve) // _MOST_POINTS + 1
    stretches = (
        range(len(memory.curve))[at : at + stride] for at in range(0, len(memory.curve), stride)
    )
    highest = (max(stretch, key=memory.curve.__getitem__) for stretch in stretches)
    return {
        "flops": costs.flops,
        "nbytes": costs.nbytes,
        "uncounted": costs.uncounted,
        "lines": [[c.line, c.flops, c.nbytes, origin_ids(c.origins)] for c in costs.lines],
        "peak": memory.peak,
        "line": memory.line,
        "inputs": memory.inputs,
        "curve": [[memory.curve[at], origin_ids(memory.origins[at])] for at in highest],
        "arrays": len(memory.alive),
        "alive": [
            [
                v.name if v.op == "input" else v.op,
                [v.shape, v.dtype],
                v.nbytes,
                origin_ids(v.origins),
            ]
            for v in memory.alive[:_MOST_ALIVE]
        ],
    }


def _stages(stages: Stages, highlighter: Highlighter, first: Stage | None = None) -> Json:
    """Those after the `first`, if it is given."""
    return {
        name: stage_payload(stages[name], highlighter, first) if name in stages.computed else None
        for name in list(stages)[bool(first) :]
    }


def _looks(listing: Listing, highlighter: Highlighter) -> Json:
    spans = highlighter.spans(language_of(listing), listing.text.split("\n"))
    return {"spans": spans, "folds": folds(listing)}
