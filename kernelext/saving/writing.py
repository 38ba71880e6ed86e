"""What a trace has computed so far, as the records of a file."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from kernelext.model import Kernel, Stage, Trace
from kernelext.model.collectives import CollectivesStage
from kernelext.model.costs import Costs
from kernelext.model.lazy import LazyStage
from kernelext.model.saved import SavedStage
from kernelext.model.source import origin_ids
from kernelext.model.stage import Links
from kernelext.saving import schema
from kernelext.support.version import __version__


def trace_json(trace: Trace) -> str:
    reached = trace.reached
    keys = {each: key for key, each in reached.items()}
    file = schema.File(
        format=schema.FORMAT,
        version=schema.VERSION,
        written_by=__version__,
        framework=trace.framework,
        inputs=trace.inputs,
        sparse_inputs=tuple(trace.layouts),
        sources=tuple(schema.Source(**vars(source)) for source in trace.sources),
        origins=tuple(origin.places for origin in trace.origins),
        first_stage=_stage(trace.stages[next(iter(trace.stages))]),
        target_names=trace.targets,
        target=keys[trace],
        targets={key: _target(each, keys) for key, each in reached.items()},
    )
    return json.dumps(msgspec.to_builtins(file), separators=(",", ":")) + "\n"


def _target(trace: Trace, keys: dict[Trace, str]) -> schema.Target:
    _, *names = trace.stages
    stages = {name: trace.stages[name] for name in names if name in trace.stages.computed}
    graph: schema.Stage | str | None = None
    if trace.has_kernel_graph:
        same = (name for name, stage in stages.items() if stage == trace.kernel_graph)
        graph = next(same, None) or _stage(trace.kernel_graph)
    costs = trace.ready_costs()
    return schema.Target(
        name=trace.target,
        title=trace.target_title,
        attached=trace.attached,
        opens_on=trace.opens_on,
        beside=tuple(keys[each] for each in trace.beside),
        findings=tuple(schema.Finding(f.kind, f.line, f.message) for f in trace.findings),
        stage_names=tuple(names),
        stages={name: _stage(stage) for name, stage in stages.items()},
        kernels=tuple(map(_kernel, trace.kernels)) if trace.has_kernels else None,
        kernel_graph=graph,
        costs=_costs(costs) if costs else None,
        times=schema.Times(**vars(trace.times)) if trace.times else None,
    )


def _stage(stage: Stage) -> schema.Stage:
    record = schema.Stage(
        name=stage.name,
        language=stage.language,
        text=stage.text,
        links=_runs(stage.links),
        nodes=_each(schema.Node, stage.nodes),
        terminals=_each(schema.Node, stage.terminals),
        resources=schema.Resources(**vars(stage.resources)) if stage.resources else None,
    )
    if isinstance(stage, SavedStage):
        record.saved = _each(schema.Array, stage.values)
    elif isinstance(stage, CollectivesStage):
        record.collectives = _each(schema.Collective, stage.values)
    elif isinstance(stage, LazyStage):
        record.lazy_graphs = tuple(schema.LazyGraph(**vars(graph)) for graph in stage.graphs)
    return record


def _kernel(kernel: Kernel) -> schema.Kernel:
    stages = kernel.stages
    changed: dict[str, Any] = {
        "links": _runs(kernel.links),
        "origins": origin_ids(kernel.origins),
        "launch": kernel.launch and schema.Launch(**vars(kernel.launch)),
        "stage_names": tuple(stages),
        "stages": {name: _stage(stages[name]) for name in stages if name in stages.computed},
    }
    return schema.Kernel(**vars(kernel) | changed)


def _costs(costs: Costs) -> schema.Costs:
    memory = costs.memory
    return schema.Costs(
        flops=costs.flops,
        nbytes=costs.nbytes,
        lines=_each(schema.LineCost, costs.lines),
        uncounted=costs.uncounted,
        memory=schema.Memory(
            peak=memory.peak,
            line=memory.line,
            inputs=memory.inputs,
            alive=_each(schema.Array, memory.alive),
            curve=tuple(zip(memory.curve, map(origin_ids, memory.origins), strict=True)),
        ),
        work=tuple(costs.work.items()),
    )


def _runs(links: Links) -> tuple[tuple[int, int, schema.Origins], ...]:
    """Machine code has thousands of lines in a row with the same origins."""
    runs: list[tuple[int, int, schema.Origins]] = []
    for line in sorted(links):
        if links.get(line - 1) == links[line]:
            runs[-1] = runs[-1][0], line, runs[-1][2]
        else:
            runs.append((line, line, origin_ids(links[line])))
    return tuple(runs)


def _each(record: type, values: Iterable[Any]) -> tuple[Any, ...]:
    """For values whose fields are named as the record's are, and include `origins`."""
    return tuple(record(**vars(value) | {"origins": origin_ids(value.origins)}) for value in values)
