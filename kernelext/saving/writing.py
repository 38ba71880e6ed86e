"""This module writes what a trace has computed so far as JSON, in the form that `schema` gives."""

import dataclasses
import json
from pathlib import PurePath
from typing import Any

import msgspec

from kernelext.model import Capture, Config, Finding, Kernel, Links, Origin, Stage, Stages, Trace
from kernelext.model.boundary import Boundary
from kernelext.model.costs import Costs, Memory
from kernelext.model.estimate import Estimate
from kernelext.model.source import Frame
from kernelext.saving import schema
from kernelext.support.users_code import package_of
from kernelext.support.version import __version__


def trace_json(trace: Trace) -> str:
    keys = {each: key for key, each in trace.reached.items()}
    file = _record(
        Capture,
        trace._capture,
        format=schema.FORMAT,
        version=schema.VERSION,
        written_by=__version__,
        sparse_inputs=tuple(trace.layouts),
        origins=[origin.places for origin in trace.origins],
        **_operations(trace.origins),
        first_stage=trace._capture.graph
        if trace.own_first_stage
        else next(iter(trace.stages.values())),
        target_names=trace.targets,
        target=keys[trace],
        targets={key: _target(each, keys) for each, key in keys.items()},
    )
    file = {name: file[name] for name in ("format", "version")} | file  # first, for a reader
    return json.dumps(file, default=_encode, separators=(",", ":")) + "\n"


def _operations(origins: tuple[Origin, ...]) -> dict[str, Any]:
    """Return each origin's frames and modules, which many share, as indices into tables."""
    if not any(origin.op for origin in origins):  # their places say all that is known
        return {}
    stacks: dict[Any, int] = {}
    chains: dict[Any, int] = {}
    operations = [
        (
            each.op,
            stacks.setdefault((each.frames, each.where), len(stacks)),
            chains.setdefault(each.modules, len(chains)),
        )
        for each in origins
    ]
    short = [([*map(_unrooted, frames)], where and _unrooted(where)) for frames, where in stacks]
    return {"operations": operations, "stacks": short, "module_chains": list(chains)}


def _unrooted(frame: Frame) -> Frame:
    """Leave out the folders of the machine that traced it, which may name its user."""
    file, line = frame
    package = package_of(file)
    parts = PurePath(file).parts
    inside = [at for at, part in enumerate(parts) if part.endswith("-packages")] if package else []
    return "/".join(parts[inside[-1] + 1 :] if inside else parts[-1:]), line


def _target(trace: Trace, keys: dict[Trace, str]) -> dict[str, Any]:
    _, *names = trace.stages
    stages = _computed(trace.stages, names)
    estimate, passes = trace.ready_estimate(), vars(trace).get("passes")
    rows = {id(kernel): at for at, kernel in enumerate(trace.kernels if trace.has_kernels else ())}
    boundaries = trace.ready_boundaries()
    graph: Stage | str | None = None
    if trace.has_kernel_graph:
        same = (name for name, stage in stages.items() if stage == trace.kernel_graph)
        graph = next(same, trace.kernel_graph)
    return _record(
        Trace,
        trace,
        name=trace.target,
        title=trace.target_title,
        beside=[keys[each] for each in trace.beside],
        stage_names=names,
        stages=stages,
        kernels=trace.kernels if trace.has_kernels else None,
        kernel_graph=graph,
        costs=trace.ready_costs(),
        estimate=estimate,
        boundaries=boundaries
        and [
            _record(
                Boundary, each, producer=rows[id(each.producer)], consumer=rows[id(each.consumer)]
            )
            for each in boundaries
        ],
        pass_names=None if passes is None else list(passes),
        passes=None if passes is None else _computed(passes, list(passes)),
    )


def _encode(value: Any) -> Any:
    """Return the stored form of a value that `json` can't write by itself."""
    match value:
        case Origin():
            return value.id
        case Stage():
            added = {
                key: getattr(value, attribute)
                for key, (subclass, attribute) in schema.STAGE_KINDS.items()
                if isinstance(value, subclass)
            }
            return _record(Stage, value, links=_runs(value.links), **added)
        case Kernel():
            names, links = list(value.stages), _runs(value.links)
            stages = _computed(value.stages, names)
            tuning = {name: value.ready(name) for name in ("config", "configs")}
            return _record(Kernel, value, links=links, stage_names=names, stages=stages, **tuning)
        case Config():
            names = list(value.stages)
            return _record(Config, value, stage_names=names, stages=_computed(value.stages, names))
        case Costs():
            return _record(Costs, value, work=list(value.work.items()))
        case Memory():
            return _record(Memory, value, curve=list(zip(value.curve, value.origins, strict=True)))
        case Estimate():
            pairs = {name: list(getattr(value, name).items()) for name in ("lines", "by_origin")}
            return _record(Estimate, value, high=None if value.gaps else value.high, **pairs)
        case Finding():  # a subclass is saved as a plain Finding
            return _record(Finding, value)
    if dataclasses.is_dataclass(value):
        return _record(type(value), value)
    return msgspec.to_builtins(value)


def _record(kind: type, value: Any, /, **given: Any) -> dict[str, Any]:
    """Return the stored fields, from `given` or else from `value`, less those at their default."""
    record = {}
    for name, (_, default) in schema.fields(kind).items():
        each = given[name] if name in given else getattr(value, name, default)
        if each != default:
            record[name] = each
    return record


def _computed(stages: Stages, names: list[str]) -> dict[str, Stage]:
    return {name: stages[name] for name in names if name in stages.computed}


def _runs(links: Links) -> schema.Runs:
    """Merge consecutive lines that have the same origins, as thousands do in machine code."""
    runs: list[tuple[int, int, tuple[Origin, ...]]] = []
    for line in sorted(links):
        first = runs.pop()[0] if links.get(line - 1) == links[line] else line
        runs.append((first, line, links[line]))
    return tuple(runs)
