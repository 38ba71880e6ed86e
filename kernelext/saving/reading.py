"""This module builds a trace from a file's records, checking that what they refer to is there."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from msgspec import UNSET, ValidationError
from msgspec.structs import asdict

from kernelext.model import Capture, Config, Kernel, Links, Origin, Stage, Stages, Trace
from kernelext.model.boundary import Boundary
from kernelext.model.costs import Costs, Memory
from kernelext.model.estimate import Estimate
from kernelext.model.passes import Pass
from kernelext.model.source import CELL_NAME
from kernelext.model.stage import Configs, Tuning
from kernelext.model.trace import FixedRecipe, Layouts
from kernelext.saving import schema, unsaved

Fields = dict[str, Any]

_TUNING = ("config", "configs")
_NOUNS = {Stage: "stage", Kernel: "kernel", Trace: "target"}  # an error names the innermost one


class _LoadedRecipe(FixedRecipe):
    """A loaded trace asks its recipe only for what the file lacks, so each method says why."""

    def stage(self, name: str) -> NoReturn:
        raise unsaved.stage(self.name, name)

    def kernels(self) -> NoReturn:
        raise unsaved.kernels(self.name, self.findings)

    def kernel_graph(self) -> NoReturn:
        raise unsaved.kernel_graph(self.name)

    def costs(self) -> NoReturn:
        raise unsaved.attribute(self.name, "costs")

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> NoReturn:
        raise unsaved.attribute(self.name, "boundaries")

    def passes(self) -> NoReturn:
        raise unsaved.attribute(self.name, "passes")

    def on(self, target: str) -> NoReturn:
        raise unsaved.target(target)


def trace_of(file: Any) -> Trace:
    """Return the trace in a validated file, or raise ValidationError if it contradicts itself."""
    sources = {place.source for places in file.origins for place in places}
    _require("source", sources, range(len(file.sources)), "an origin")
    origins = tuple(_origins(file))
    besides = [key for target in file.targets.values() for key in target.beside]
    _require("target", [file.target, *besides], file.targets, "the file")
    fields = _build(file, origins, "the file")
    targets = fields["targets"]
    fields |= {
        "origins": origins,
        "graph": fields["first_stage"],
        "findings": (),  # each target has them all
        "targets": file.target_names,
        "layouts": Layouts({x: functools.partial(_no_layout, x) for x in file.sparse_inputs}),
        "costs": _LoadedRecipe.costs,
        "estimate": _no_estimate if file.first_stage.name in ("fx", "aten", "jaxpr") else None,
    }
    capture = _make(Capture, fields)
    family = {key: _trace(capture, target) for key, target in targets.items()}
    for key, trace in family.items():
        trace._family = family
        trace.beside = tuple(family[other] for other in file.targets[key].beside)
    return family[file.target]


def _origins(file: Any) -> Iterator[Origin]:
    if not file.operations:  # an older file has only their places
        for at, places in enumerate(file.origins):
            frames = tuple((file.sources[n].label or CELL_NAME, line) for n, line in places)
            yield Origin(at, places, "", frames, (), frames[-1] if frames else None)
        return
    _require("operation", range(len(file.origins)), range(len(file.operations)), "the file")
    stacks, chains = file.stacks or (), file.module_chains or ()
    _require("stack", {each[1] for each in file.operations}, range(len(stacks)), "an origin")
    _require("module", {each[2] for each in file.operations}, range(len(chains)), "an origin")
    for at, places in enumerate(file.origins):
        op, stack, chain = file.operations[at]
        yield Origin(at, places, op, stacks[stack][0], chains[chain], stacks[stack][1])


def _build(value: Any, origins: tuple[Origin, ...], where: str) -> Any:
    """Return a validated value with each record and origin id replaced by the model's object."""
    if type(value) in (tuple, list, frozenset):
        return type(value)([_build(each, origins, where) for each in value])
    if type(value) is dict:
        return {key: _build(each, origins, where) for key, each in value.items()}
    if type(value) is schema.OriginId:
        _require("origin", [value], range(len(origins)), where)
        return origins[value]
    if not isinstance(value, schema.Record):
        return value
    kind = value._kind
    if kind in _NOUNS:
        where = f"{_NOUNS[kind]} {value.name!r}"  # type: ignore[attr-defined]
    elif kind is Costs:
        where = "a cost"
    fields = {name: each for name, each in asdict(value).items() if each is not UNSET}
    for name in value._nested:
        if name in fields:
            fields[name] = _build(fields[name], origins, where)
    return _finish(kind, fields, where)


def _finish(kind: type, fields: Fields, where: str) -> Any:
    """Return the object that has these stored fields, undoing what `writing` did to them."""
    if kind in (Config, Kernel, Trace):
        _require("stage name", fields["stages"], fields["stage_names"], where)
    if kind in (Capture, Trace, Boundary):
        return fields  # these are made last, as each needs the other's fields
    if kind is Stage:
        return _stage(fields, where)
    if kind in (Config, Kernel):
        stages = Stages(fields.pop("stage_names"))
        stages.computed |= fields["stages"]
        fields["stages"] = stages
    if kind is Kernel:
        tuning = Tuning()
        tuning.computed |= {key: each for key in _TUNING if (each := fields.pop(key, None))}
        fields |= {"links": _links(fields, where), "_tuning": tuning}
    elif kind is Costs:
        fields["work"] = dict(fields["work"])
    elif kind is Estimate:
        fields |= {name: dict(fields[name]) for name in ("lines", "by_origin")}
        if fields["seconds"] is not None and fields["high"] is None:
            fields["high"] = math.inf
    elif kind is Memory:
        fields["origins"] = tuple(origins for _, origins in fields["curve"])
        fields["curve"] = tuple(nbytes for nbytes, _ in fields["curve"])
    return kind(**fields)


def _trace(capture: Capture, fields: Fields) -> Trace:
    about = [fields.pop(key) for key in ("name", "title", "attached", "stage_names", "findings")]
    trace = Trace(capture, _LoadedRecipe(*about))
    where = f"target {trace.target!r}"
    stages = fields.pop("stages")
    trace.stages.computed |= stages
    if own := fields.get("own_first_stage"):
        trace.stages.computed[own.name] = own
    if (kernels := fields.pop("kernels")) is not None:
        trace.kernels = tuple(_explained(k, trace.target, at) for at, k in enumerate(kernels))
    if isinstance(graph := fields.pop("kernel_graph"), str):
        _require("stage", [graph], stages, where)
        trace.kernel_graph = stages[graph]
    elif graph:
        trace.kernel_graph = graph
    if costs := fields.pop("costs"):
        trace.costs = costs
    if times := fields["times"]:
        if kernels is None or len(kernels) != len(times.kernels):
            raise ValidationError(f"{where} has times for other kernels than its own")
        if not costs:
            raise ValidationError(f"{where} has times, but no costs to share them by")
    _add_what_follows(trace, fields, where)
    vars(trace).update(fields)
    return trace


def _add_what_follows(trace: Trace, fields: Fields, where: str) -> None:
    """Give a trace its estimate, boundaries and passes, and take them out of `fields`."""
    kernels = trace.kernels if trace.has_kernels else ()
    if estimate := fields.pop("estimate", None):
        if estimate.kernels and len(estimate.kernels) != len(kernels):
            raise ValidationError(f"{where} has an estimate for other kernels than its own")
        _require("origin", estimate.by_origin, range(len(trace.origins)), where)
        trace.estimate = estimate
    if (boundaries := fields.pop("boundaries", None)) is not None:
        ends = "producer", "consumer"
        _require("kernel", (b[end] for b in boundaries for end in ends), range(len(kernels)), where)
        trace.boundaries = tuple(
            Boundary(**each | {end: kernels[each[end]] for end in ends}) for each in boundaries
        )
    names, stages = fields.pop("pass_names", None), fields.pop("passes", None) or {}
    if names is not None:
        passes = {name: _make(Pass, vars(stage)) for name, stage in stages.items()}
        _require(
            "pass", [*passes, *filter(None, (p.before for p in passes.values()))], names, where
        )
        trace.passes = unsaved.passes(trace.target, names, passes)


def _explained(kernel: Kernel, target: str, index: int) -> Kernel:
    """Return a kernel that, when asked for a part that wasn't saved, says how to save it."""

    def explained(whole: Any, path: str) -> Any:
        def missing(name: str) -> NoReturn:
            raise unsaved.kernel_stage(target, index, name, path)

        stages = Stages(whole.stages, missing)
        stages.computed |= whole.stages.computed
        return replace(whole, stages=stages)

    def untuned(name: str) -> NoReturn:
        raise unsaved.tuning(target, index, name)

    tuning = Tuning(untuned if "ttgir" in kernel.stages else None)
    if config := kernel.ready("config"):
        tuning.computed["config"] = explained(config, ".config")
    if configs := kernel.ready("configs"):
        each = (explained(config, f".configs[{at}]") for at, config in enumerate(configs))
        tuning.computed["configs"] = Configs(each).titled(kernel.name, target)
    result: Kernel = explained(kernel, "")
    return replace(result, _tuning=tuning)


def _stage(fields: Fields, where: str) -> Any:
    nodes = (*fields["nodes"], *fields["terminals"])
    ids = {node.id for node in nodes}
    if len(ids) < len(nodes):
        raise ValidationError(f"{where} has two nodes with the same id")
    edges = [edge for node in nodes for edge in node.inputs]
    _require("node", (edge.node for edge in edges), ids, where)
    _require("node", (at for node in nodes for at in node.after), ids, where)
    if any(edge.output < 0 for edge in edges):
        raise ValidationError(f"{where} has an edge from a negative output")
    fields["links"] = _links(fields, where)
    for key, (subclass, attribute) in schema.STAGE_KINDS.items():
        if fields.get(key) is not None:
            return _make(subclass, fields | {attribute: fields[key]})
    return _make(Stage, fields)


def _links(fields: Fields, where: str) -> Links:
    links: dict[int, tuple[Origin, ...]] = {}
    done, lines = 0, fields["text"].count("\n") + 1
    for first, last, origins in fields["links"]:
        if not done < first <= last <= lines:
            raise ValidationError(
                f"{where} links lines {first} to {last}, out of order or beyond its {lines}"
            )
        links |= dict.fromkeys(range(first, last + 1), origins)
        done = last
    return links


def _make(kind: Any, fields: Fields) -> Any:
    """Return an instance of a dataclass, from those of the fields that it has."""
    return kind(**{name: fields[name] for name in fields.keys() & kind.__dataclass_fields__})


def _no_estimate(trace: Trace, recipe: _LoadedRecipe) -> NoReturn:
    raise unsaved.attribute(recipe.name, "estimate")


def _no_layout(label: str) -> NoReturn:
    raise unsaved.layout(label)


def _require(noun: str, wanted: Iterable[Any], present: Any, where: str) -> None:
    for each in wanted:
        if each not in present:
            raise ValidationError(f"{where} refers to {noun} {each!r}, which isn't there")
