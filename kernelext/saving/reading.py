"""The records of a file as a trace, checking that whatever they refer to is there."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec import ValidationError
from msgspec.structs import asdict

from kernelext import model
from kernelext.model import Origin, Trace, costs
from kernelext.model.collectives import Collective, CollectivesStage
from kernelext.model.lazy import LazyGraph, LazyStage
from kernelext.model.saved import Saved, SavedStage
from kernelext.model.times import Times
from kernelext.model.trace import Layouts
from kernelext.saving import schema, unsaved


@dataclass(frozen=True)
class _Spent:
    """The recipe of a loaded trace, and its target. It is asked only for what the file lacks."""

    name: str
    title: str
    attached: bool
    stage_names: tuple[str, ...]
    findings: tuple[model.Finding, ...]

    @property
    def target(self) -> "_Spent":
        return self

    def stage(self, name: str) -> NoReturn:
        raise unsaved.stage(self.name, name)

    def kernels(self) -> NoReturn:
        raise unsaved.kernels(self.name, self.findings)

    def kernel_graph(self) -> NoReturn:
        raise unsaved.kernel_graph(self.name)

    def costs(self) -> NoReturn:
        raise unsaved.costs(self.name)

    def on(self, target: str) -> NoReturn:
        raise unsaved.target(target)


def trace_of(file: schema.File) -> Trace:
    """Raises `ValidationError` for a file that contradicts itself."""
    sources = {source for places in file.origins for source, _ in places}
    _require("source", sources, range(len(file.sources)), "an origin")
    besides = [key for target in file.targets.values() for key in target.beside]
    _require("target", [file.target, *besides], file.targets, "the file")
    reader = _Reader(file)
    capture = model.Capture(
        framework=file.framework,
        inputs=file.inputs,
        sources=tuple(model.Source(**asdict(source)) for source in file.sources),
        origins=reader.origins,
        graph=reader.stage(file.first_stage),
        findings=(),  # each target has them all
        targets=file.target_names,
        layouts=Layouts({x: functools.partial(_no_layout, x) for x in file.sparse_inputs}),
        costs=_Spent.costs,
    )
    family = {key: reader.trace(capture, target) for key, target in file.targets.items()}
    for key, trace in family.items():
        trace._family = family
        trace.beside = tuple(family[other] for other in file.targets[key].beside)
    return family[file.target]


class _Reader:
    def __init__(self, file: schema.File) -> None:
        self.origins = tuple(
            Origin(at, tuple(map(model.Place._make, places)))
            for at, places in enumerate(file.origins)
        )

    def trace(self, capture: model.Capture, record: schema.Target) -> Trace:
        findings = tuple(model.Finding(**asdict(finding)) for finding in record.findings)
        recipe = _Spent(record.name, record.title, record.attached, record.stage_names, findings)
        trace, where = Trace(capture, recipe), f"target {record.name!r}"
        trace.opens_on = record.opens_on
        trace.stages.computed |= self._stages(record, where)
        if record.kernels is not None:
            trace.kernels = tuple(
                self._kernel(kernel, record.name, at) for at, kernel in enumerate(record.kernels)
            )
        if isinstance(record.kernel_graph, str):
            _require("stage", [record.kernel_graph], record.stages, where)
            trace.kernel_graph = trace.stages[record.kernel_graph]
        elif record.kernel_graph:
            trace.kernel_graph = self.stage(record.kernel_graph)
        if record.costs:
            trace.costs = self._costs(record.costs)
        if times := record.times:
            if record.kernels is None or len(record.kernels) != len(times.kernels):
                raise ValidationError(f"{where} has times for other kernels than its own")
            if not record.costs:
                raise ValidationError(f"{where} has times, but no costs to share them by")
            trace.times = Times(**asdict(times))
        return trace

    def stage(self, record: schema.Stage) -> model.Stage:
        where = f"stage {record.name!r}"
        nodes = (*record.nodes, *record.terminals)
        ids = {node.id for node in nodes}
        if len(ids) < len(nodes):
            raise ValidationError(f"{where} has two nodes with the same id")
        _require("node", (at for node in nodes for at, _ in node.inputs), ids, where)
        _require("node", (at for node in nodes for at in node.after), ids, where)
        fields: dict[str, Any] = {
            "name": record.name,
            "language": record.language,
            "text": record.text,
            "links": self._links(record, where),
            "nodes": tuple(self._node(node, where) for node in record.nodes),
            "terminals": tuple(self._node(node, where) for node in record.terminals),
            "resources": record.resources and model.Resources(**asdict(record.resources)),
        }
        if record.saved is not None:
            values = tuple(self._make(Saved, each, where) for each in record.saved)
            return SavedStage(**fields, values=values)
        if record.collectives is not None:
            collectives = tuple(
                self._make(Collective, each, where, results=_values(each.results))
                for each in record.collectives
            )
            return CollectivesStage(**fields, values=collectives)
        if record.lazy_graphs is not None:
            graphs = tuple(LazyGraph(**asdict(each)) for each in record.lazy_graphs)
            return LazyStage(**fields, graphs=graphs)
        return model.Stage(**fields)

    def _stages(self, owner: schema.Target | schema.Kernel, where: str) -> dict[str, model.Stage]:
        _require("stage name", owner.stages, owner.stage_names, where)
        return {name: self.stage(stage) for name, stage in owner.stages.items()}

    def _node(self, record: schema.Node, where: str) -> model.Node:
        inputs = tuple(map(model.Edge._make, record.inputs))
        return self._make(model.Node, record, where, inputs=inputs, outputs=_values(record.outputs))

    def _kernel(self, record: schema.Kernel, target: str, index: int) -> model.Kernel:
        def missing(name: str) -> NoReturn:
            raise unsaved.kernel_stage(target, index, name)

        where = f"kernel {record.name!r}"
        fields = asdict(record)
        stages = model.Stages(fields.pop("stage_names"), missing)
        stages.computed |= self._stages(record, where)
        fields |= {
            "links": self._links(record, where),
            "origins": self._origins(record.origins, where),
            "launch": record.launch and model.Launch(**asdict(record.launch)),
            "stages": stages,
        }
        return model.Kernel(**fields)

    def _costs(self, record: schema.Costs) -> costs.Costs:
        memory, where = record.memory, "a cost"
        return costs.Costs(
            flops=record.flops,
            nbytes=record.nbytes,
            lines=tuple(self._make(costs.LineCost, each, where) for each in record.lines),
            uncounted=record.uncounted,
            memory=costs.Memory(
                peak=memory.peak,
                line=memory.line,
                inputs=memory.inputs,
                alive=tuple(self._make(Saved, each, where) for each in memory.alive),
                curve=tuple(nbytes for nbytes, _ in memory.curve),
                origins=tuple(self._origins(ids, where) for _, ids in memory.curve),
            ),
            work=dict(record.work),
        )

    def _links(self, record: schema.Listing, where: str) -> model.Links:
        links: dict[int, tuple[Origin, ...]] = {}
        done, lines = 0, record.text.count("\n") + 1
        for first, last, ids in record.links:
            if not done < first <= last <= lines:
                raise ValidationError(
                    f"{where} links lines {first} to {last}, out of order or beyond its {lines}"
                )
            links |= dict.fromkeys(range(first, last + 1), self._origins(ids, where))
            done = last
        return links

    def _make(self, kind: type, record: Any, where: str, **changed: Any) -> Any:
        """For a record whose fields are named as the model's are, and include `origins`."""
        return kind(**asdict(record) | changed | {"origins": self._origins(record.origins, where)})

    def _origins(self, ids: schema.Origins, where: str) -> tuple[Origin, ...]:
        _require("origin", ids, range(len(self.origins)), where)
        return tuple(self.origins[at] for at in ids)


def _values(pairs: Iterable[schema.Value]) -> tuple[model.Value, ...]:
    return tuple(map(model.Value._make, pairs))


def _no_layout(label: str) -> NoReturn:
    raise unsaved.layout(label)


def _require(noun: str, wanted: Iterable[Any], present: Any, where: str) -> None:
    for each in wanted:
        if each not in present:
            raise ValidationError(f"{where} refers to {noun} {each!r}, which isn't there")
