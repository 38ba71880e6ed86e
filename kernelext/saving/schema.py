"""This module derives the records of a saved file from the model's classes.

A record has each public field that its class declares, and leaves out one that has its default.
So a new field with a default is saved and loaded with no change here. The tables below list where
version 1 of the file differs from the model. docs/architecture.md says what needs a new `VERSION`.
"""

import dataclasses
import functools
import sys
import typing
from types import UnionType
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from kernelext.model import (
    Capture,
    Config,
    Finding,
    Kernel,
    Launch,
    Module,
    Node,
    Origin,
    Place,
    Source,
    Stage,
    Trace,
)
from kernelext.model.boundary import Boundary
from kernelext.model.collectives import Collective, CollectivesStage
from kernelext.model.costs import Costs, Memory
from kernelext.model.estimate import Estimate
from kernelext.model.lazy import LazyStage
from kernelext.model.passes import Pass
from kernelext.model.saved import SavedStage
from kernelext.model.source import Frame
from kernelext.model.times import Times

FORMAT = "kernelext trace"
VERSION = 1

Index = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]  # which rules out NaN
# The first and last line of each run of lines that have the same origins, and those origins.
Runs = tuple[tuple[int, int, tuple[Origin, ...]], ...]

# A subclass of Stage is told apart by the key under which it stores the attribute that it adds.
STAGE_KINDS: dict[str, tuple[type[Stage], str]] = {
    "saved": (SavedStage, "values"),
    "collectives": (CollectivesStage, "values"),
    "lazy_graphs": (LazyStage, "graphs"),
    "pass_before": (Pass, "before"),
}
# These fields are required, and have another type in the model or aren't fields of it at all.
_STORED_AS: dict[type, dict[str, Any]] = {
    Capture: {  # the whole file
        "format": str,
        "version": int,
        "written_by": str,  # kernelext's release
        "sparse_inputs": tuple[str, ...],
        "sources": Annotated[tuple[Source, ...], msgspec.Meta(min_length=1)],  # the cell is first
        "origins": tuple[tuple[Place, ...], ...],
        "first_stage": Stage,
        "target_names": tuple[str, ...],  # the names that the live trace's `on` accepted
        "target": str,  # the key of the trace that was saved
        "targets": dict[str, Trace],  # by the name that `on` was given
    },
    Trace: {
        "name": str,
        "title": str,
        "attached": bool,
        "beside": tuple[str, ...],  # keys of the file's `targets`
        "findings": tuple[Finding, ...],
        "stage_names": tuple[str, ...],  # after the first stage
        "stages": dict[str, Stage],  # those that were computed
        "kernels": tuple[Kernel, ...] | None,
        "kernel_graph": Stage | str | None,  # a string is the name of one of `stages`
        "costs": Costs | None,
    },
    Stage: {"links": Runs},
    Kernel: {"links": Runs, "stage_names": tuple[str, ...], "stages": dict[str, Stage]},
    Config: {"stage_names": tuple[str, ...], "stages": dict[str, Stage]},
    Node: {"id": Index},
    Costs: {"work": tuple[tuple[Index, Amount], ...]},
    Memory: {"curve": tuple[tuple[int, tuple[Origin, ...]], ...]},  # zipped with `origins`
    Times: {"kernels": tuple[Amount, ...], "unattributed": Amount},
    Boundary: {"producer": Index, "consumer": Index},  # among the target's kernels
    Estimate: {
        "high": Amount | None,  # None for a lower bound too, since JSON has no infinity
        "lines": tuple[tuple[int | None, Amount], ...],
        "by_origin": tuple[tuple[Index, Amount], ...],
    },
}
# These are None in an older file, or if a trace or a kernel hasn't yet computed them.
_OPTIONAL: dict[type, dict[str, Any]] = {
    Trace: {
        "estimate": Estimate,
        "boundaries": tuple[Boundary, ...],
        "pass_names": tuple[str, ...],
        "passes": dict[str, Stage],  # those that were looked at
    },
    Capture: {
        # For each origin: its operation, and an index into each of the next two.
        "operations": tuple[tuple[str, Index, Index], ...],
        "stacks": tuple[tuple[tuple[Frame, ...], Frame | None], ...],  # `frames` and `where`
        "module_chains": tuple[tuple[Module, ...], ...],
    },
    Kernel: {"config": Config, "configs": tuple[Config, ...]},
}
_NOT_STORED: dict[type, str] = {
    Capture: "graph findings layouts derived costs advice estimate",
    Kernel: "work",
    Memory: "origins",
}
# Version 1 requires these fields, although they have defaults. A new field is never added here.
_REQUIRED: dict[type, str] = {
    Trace: "times",
    Stage: "nodes terminals",
    Kernel: "origins ops backward calls bytes_read bytes_written flops launch",
    Launch: "group shared_bytes candidates",
    Collective: "runs name results origins",
}


class Field(NamedTuple):
    annotation: Any
    default: Any = dataclasses.MISSING  # which makes it required


class Record(msgspec.Struct):
    """A Record is one validated JSON object. A field that the object left out is UNSET."""

    # No stored field has a name that starts as these do.
    _kind: ClassVar[type]  # the model's class
    _nested: ClassVar[tuple[str, ...]]  # the fields that hold other records, or origins' ids


class OriginId(int):
    """An OriginId stands for an Origin in a record. It is an index into the file's `origins`."""


@functools.cache
def fields(kind: type) -> dict[str, Field]:
    """Return the fields that are stored for one of the model's classes."""
    found = _declared(kind)
    for key, (subclass, attribute) in STAGE_KINDS.items() if kind is Stage else ():
        found |= _declared(subclass)
        found[key] = Field(found.pop(attribute).annotation | None, None)
    for name in _NOT_STORED.get(kind, "").split():
        del found[name]
    found |= {name: Field(found[name].annotation) for name in _REQUIRED.get(kind, "").split()}
    found |= {name: Field(each | None, None) for name, each in _OPTIONAL.get(kind, {}).items()}
    return found | {name: Field(each) for name, each in _STORED_AS.get(kind, {}).items()}


def validate(document: Any) -> Any:
    """Return parsed JSON as Records, or raise ValidationError. Unknown fields are ignored."""
    return msgspec.convert(document, _FILE, str_keys=True, dec_hook=_origin_id)


def _declared(kind: type) -> dict[str, Field]:
    """Return the public fields of a dataclass, or those annotated in the body of `Trace`."""
    hints = typing.get_type_hints(kind, include_extras=True)
    if dataclasses.is_dataclass(kind):
        defaults = {
            each.name: each.default_factory() if callable(each.default_factory) else each.default
            for each in dataclasses.fields(kind)
        }
    else:
        defaults = {name: getattr(kind, name, dataclasses.MISSING) for name in hints}
    return {name: Field(hints[name], each) for name, each in defaults.items() if name[0] != "_"}


@functools.cache
def _record(kind: type) -> type[msgspec.Struct]:
    stored, nested = [], []
    for name, (annotation, default) in fields(kind).items():
        absent = msgspec.NODEFAULT if default is dataclasses.MISSING else msgspec.UNSET
        stored.append((name, _stored(annotation), absent))
        if _stored(annotation) != annotation:
            nested.append(name)
    about = {"__module__": __name__, "_kind": kind, "_nested": tuple(nested)}
    return msgspec.defstruct(kind.__name__, stored, bases=(Record,), namespace=about, kw_only=True)


def _stored(annotation: Any) -> Any:
    """Return an annotation with each of the model's classes in it replaced by its stored form."""
    if annotation is Origin:
        return OriginId
    if annotation is Trace or dataclasses.is_dataclass(annotation):
        return _record(typing.cast(type, annotation))
    outer: Any = typing.get_origin(annotation)
    inner = tuple(map(_stored, typing.get_args(annotation)))
    return (typing.Union if outer is UnionType else outer)[inner] if inner else annotation


def _origin_id(kind: type, value: Any) -> OriginId:
    if kind is not OriginId:
        raise NotImplementedError(f"a saved trace can't hold a {kind}")
    if type(value) is not int or value < 0:
        raise ValueError("Expected `int` >= 0")
    return OriginId(value)


_FILE = _record(Capture)
