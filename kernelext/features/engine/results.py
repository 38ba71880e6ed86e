"""This module brings an inspection's result from an engine, and later what is computed on demand.

The engine keeps the real traces and kernels under numbers. The notebook gets all that they have
computed so far, and asks by number for the rest.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

from kernelext.features.engine import failures
from kernelext.features.engine.failures import for_a_terminal
from kernelext.features.engine.link import Link
from kernelext.features.engine.packing import Packer
from kernelext.features.engine.parcels import Parcel, Unpacker
from kernelext.features.engine.pieces import Pieces
from kernelext.model import Capture, CheckRow, Finding, Kernel, Stage, Stages, Trace
from kernelext.model.boundary import Boundary
from kernelext.model.costs import Costs
from kernelext.model.estimate import Estimate
from kernelext.model.run import Need
from kernelext.model.stage import OnDemand
from kernelext.support import progress

_COMPUTED = ("kernels", "kernel_graph", "costs", "estimate", "boundaries", "passes")
_ADVICE = {Finding: "message", CheckRow: "message", Need: "command"}
_CAPTURED = ("framework", "inputs", "sources", "origins", "graph", "targets", "layouts")


@dataclass(frozen=True)
class Question:
    """A Question asks for a part of a result that an engine keeps."""

    result: str
    number: int
    path: tuple[Callable[[Any], Any], ...]
    has: dict[int, set[str]]  # by each trace's number, what the notebook already holds of it


@dataclass(frozen=True)
class Answer:
    parcel: Parcel | None = None
    failure: failures.Failure | None = None
    result: str | None = None  # the name under which the engine keeps more
    findings: tuple[Finding, ...] = ()
    writes: tuple[tuple[int, int, bytes], ...] = ()

    @property
    def digests(self) -> list[bytes]:
        parcels = [*filter(None, [self.parcel]), *failures.parcels(self.failure)]
        names = [name for parcel in parcels for name in parcel.digests]
        return list(dict.fromkeys([*names, *(name for *_, name in self.writes)]))


class Kept:
    """This is the engine's side of one result."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def pack(self, value: Any, has: dict[int, set[str]], pieces: Pieces) -> Parcel:
        """Pack a value, and then what each trace has that the notebook lacks."""
        packer = _ResultPacker(self, has, pieces)
        packer.add("the result", value)
        for number, each in enumerate(self.objects):  # which grows meanwhile
            if isinstance(each, Trace):
                packer.add("the result", (each, _news(each, has.get(number, set()))))
        return packer.parcel()


def _news(trace: Trace, has: set[str]) -> dict[str, Any]:
    # Views and `save` take these to be at hand, so they mustn't need the engine.
    trace.ready_estimate(), trace.ready_costs(), trace.ready_boundaries()
    computed = {name: vars(trace)[name] for name in _COMPUTED if name in vars(trace).keys() - has}
    stages = {name: each for name, each in trace.stages.computed.items() if f"[{name}]" not in has}
    shown = {name: getattr(trace, name) for name in ("opens_on", "as_text", "beside", "times")}
    return {
        "attributes": computed | ({} if has else shown),
        "stages": stages,
        "findings": trace.findings,
        "family": trace.reached,
    }


class _ResultPacker(Packer):
    failure = "can't be brought back from the engine"

    def __init__(self, kept: Kept, has: dict[int, set[str]], pieces: Pieces) -> None:
        super().__init__(pieces)
        self._kept, self._has = kept, has

    def is_own(self, module: str | None) -> bool:
        return False

    def reducer_override(self, value: Any) -> Any:
        if (name := _ADVICE.get(type(value))) and (text := getattr(value, name)):
            return object.__new__, (type(value),), vars(value) | {name: for_a_terminal(text)}
        if not issubclass(type(value), Trace | Capture | Kernel | OnDemand):
            return super().reducer_override(value)
        number = self._kept.number(value)
        if number in self._has:
            return _known, (self, number)
        if isinstance(value, OnDemand):
            made = self, number, type(value), tuple(value)
            return _on_demand, made, value.computed, None, None, _add_computed
        if isinstance(value, Kernel):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return _kernel, (self, number, fields | {"_cells": value.is_editable})
        if isinstance(value, Capture):
            fields = {name: getattr(value, name) for name in (*_CAPTURED, "lists_eager_work")}
            return _capture, (self, number, fields, bool(value.costs), bool(value.estimate))
        first, *later = value.stages
        about = value.target, value.target_title, value.attached, tuple(later), value.stages[first]
        return _trace, (self, number, value._capture, about)


class Remote:
    """This is the notebook's side of one result. The engine forgets its own when this is freed."""

    def __init__(self, link: Link, answer: Answer) -> None:
        self.link, self.notes, self._name = link, answer.findings, answer.result
        self.objects: dict[int, Any] = {}
        if answer.result:
            weakref.finalize(self, link.known.released.append, answer.result)

    def read(self, parcel: Parcel, pieces: Pieces) -> Any:
        value, *news = Unpacker(parcel, pieces, known=[self]).values("in the notebook")
        for trace, new in news:
            trace.learn(**new)
        return value

    def ask(self, number: int, *path: Callable[[Any], Any]) -> Any:
        assert self._name
        has = {n: _held(each) for n, each in list(self.objects.items())}
        pieces: Pieces = {}
        progress.step(f"Asking {self.link.host}")
        answer = self.link.work(Question(self._name, number, path, has), have=pieces)
        value = self.read(answer.parcel, pieces)  # a failure may have added findings too
        if answer.failure:
            raise failures.raised(
                answer.failure, lambda each: Unpacker(each, pieces), self.link.host
            )
        return value


def _held(value: Any) -> set[str]:
    if not isinstance(value, EngineTrace) or not value.is_informed:
        return set()
    return {*vars(value), *(f"[{name}]" for name in value.stages.computed)}


@dataclass
class _Recipe:
    """This recipe asks the engine's trace. It is also its own TargetInfo."""

    ask: Callable[..., Any]
    name: str
    title: str
    attached: bool
    stage_names: tuple[str, ...]
    first_stage: Stage
    findings: Sequence[Finding] = ()

    @property
    def target(self) -> "_Recipe":
        return self

    def stage(self, name: str) -> Any:
        return self.ask(attrgetter("stages"), itemgetter(name))

    def kernels(self) -> Any:
        return self.ask(attrgetter("kernels"))

    def kernel_graph(self) -> Any:
        return self.ask(attrgetter("kernel_graph"))

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> Any:
        return self.ask(attrgetter("boundaries"))

    def passes(self) -> Any:
        return self.ask(attrgetter("passes"))

    def on(self, target: str) -> Any:
        return self.ask(methodcaller("on", target))


class EngineTrace(Trace):
    """An EngineTrace is a Trace whose later parts an engine computes."""

    _recipe: Any
    is_informed = False

    def __init__(self, capture: Capture, recipe: _Recipe, remote: Remote) -> None:
        super().__init__(capture, recipe)
        self.host, self._notes = remote.link.host, remote.notes

    def learn(
        self,
        attributes: dict[str, Any],
        stages: Stages,
        findings: tuple[Finding, ...],
        family: dict[str, Trace],
    ) -> None:
        vars(self).update(attributes)
        self.stages.computed |= stages
        self._recipe.findings, self._family, self.is_informed = findings, dict(family), True

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._notes, *self._recipe.findings)

    def on(self, target: str) -> Trace:
        return self._family.get(target) or self._recipe.on(target)

    def ready_costs(self) -> Costs | None:
        return vars(self).get("costs")

    def ready_estimate(self) -> Estimate | None:
        return vars(self).get("estimate")

    def ready_boundaries(self) -> tuple[Boundary, ...] | None:
        return vars(self).get("boundaries")


def _known(arrival: Unpacker, number: int) -> Any:
    return arrival.known[0].objects[number]


def _numbered(make: Callable[..., Any]) -> Callable[..., Any]:
    """Have a function make the notebook's copy of an object, unless another thread just has."""

    @functools.wraps(make)
    def arrive(arrival: Unpacker, number: int, *arguments: Any) -> Any:
        remote = arrival.known[0]
        made = make(remote, functools.partial(remote.ask, number), *arguments)
        return remote.objects.setdefault(number, made)

    return arrive


@_numbered
def _on_demand(remote: Remote, ask: Any, kind: Any, names: tuple[str, ...]) -> Any:
    made = kind.__new__(kind)
    OnDemand.__init__(made, names, lambda name: ask(itemgetter(name)))
    return made


def _add_computed(made: OnDemand[Any], computed: dict[str, Any]) -> None:
    made.computed = computed | made.computed


@_numbered
def _kernel(remote: Remote, ask: Any, fields: dict[str, Any]) -> Kernel:
    cells = functools.partial(ask, methodcaller("cells")) if fields["_cells"] else None
    fields["_cells"] = cells
    return Kernel(**fields)


@_numbered
def _capture(
    remote: Remote, ask: Any, fields: dict[str, Any], has_costs: bool, has_estimate: bool
) -> Capture:
    return Capture(
        **fields,
        findings=(),  # each trace has them all
        costs=(lambda recipe: recipe.ask(attrgetter("costs"))) if has_costs else None,
        estimate=(lambda _, recipe: recipe.ask(attrgetter("estimate"))) if has_estimate else None,
    )


@_numbered
def _trace(remote: Remote, ask: Any, capture: Capture, about: tuple[Any, ...]) -> Trace:
    return EngineTrace(capture, _Recipe(ask, *about), remote)
