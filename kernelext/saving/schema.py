"""Version 1 of the saved file, field by field.

These classes are the format, and are apart from the model's so that the model is free to change.
Released files must load for ever: a change here, even of a default, needs a new `VERSION`.
"""

import sys
from typing import Annotated

from msgspec import Meta, Struct

FORMAT = "kernelext trace"
VERSION = 1

Index = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]  # which rules out NaN
Origins = tuple[Index, ...]  # into the file's `origins`
Shape = tuple[int | str, ...]
Value = tuple[Shape, str]  # with its dtype


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A JSON object, which leaves out a field that has its default."""


class Source(Record):
    label: str
    lines: tuple[tuple[int, str], ...]


class Finding(Record):
    kind: str
    line: int | None
    message: str


class Node(Record):
    id: Index
    op: str
    name: str = ""
    inputs: tuple[tuple[Index, Index], ...] = ()  # a node's id, and which of its outputs
    outputs: tuple[Value, ...] = ()
    group: tuple[str, ...] = ()
    origins: Origins = ()
    text_line: int | None = None
    details: tuple[tuple[str, str], ...] = ()
    opens: str | None = None
    layout: str | None = None
    sharding: str | None = None
    flops: int | None = 0
    nbytes: int = 0
    runs: int | None = 1
    backward: bool = False
    effect: str | None = None
    ref: str | None = None
    index: str | None = None
    after: tuple[Index, ...] = ()


class Resources(Record):
    registers: int
    spills: int
    shared_bytes: int


class Array(Record):
    name: str
    op: str
    shape: Shape
    dtype: str
    origins: Origins


class Collective(Record):
    kind: str
    nbytes: int
    group_size: int
    cause: str
    runs: int | None
    name: str
    results: tuple[Value, ...]
    origins: Origins


class LazyGraph(Record):
    hash: str
    line: int | None
    reason: str
    reused: bool | None


class Listing(Record):
    name: str
    language: str
    text: str
    links: tuple[tuple[int, int, Origins], ...]  # the first and last line of a run that shares them


class Stage(Listing):
    nodes: tuple[Node, ...]
    terminals: tuple[Node, ...]
    resources: Resources | None = None
    saved: tuple[Array, ...] | None = None
    collectives: tuple[Collective, ...] | None = None
    lazy_graphs: tuple[LazyGraph, ...] | None = None


class Launch(Record):
    grid: tuple[int, ...]
    group: tuple[int, ...] | None
    shared_bytes: int | None
    candidates: int


class Kernel(Listing):
    origins: Origins
    ops: tuple[str, ...]
    backward: bool
    calls: int
    bytes_read: int | None
    bytes_written: int | None
    flops: int | None
    launch: Launch | None
    stage_names: tuple[str, ...]
    stages: dict[str, Stage]  # those that were computed


class LineCost(Record):
    line: int | None
    flops: int
    nbytes: int
    origins: Origins


class Memory(Record):
    peak: int
    line: int | None
    inputs: int
    alive: tuple[Array, ...]
    curve: tuple[tuple[int, Origins], ...]  # the bytes alive at each operation, and its origins


class Costs(Record):
    flops: int
    nbytes: int
    lines: tuple[LineCost, ...]
    uncounted: tuple[str, ...]
    memory: Memory
    work: tuple[tuple[Index, Amount], ...]  # by origin


class Times(Record):
    kernels: tuple[Amount, ...]
    unattributed: Amount


class Target(Record):
    name: str
    title: str
    attached: bool
    opens_on: str
    beside: tuple[str, ...]  # keys of the file's `targets`
    findings: tuple[Finding, ...]
    stage_names: tuple[str, ...]  # after the first stage
    stages: dict[str, Stage]  # those that were computed
    kernels: tuple[Kernel, ...] | None
    kernel_graph: Stage | str | None  # a string names the stage that it is
    costs: Costs | None
    times: Times | None


class File(Record):
    format: str
    version: int
    written_by: str  # kernelext's release
    framework: str
    inputs: tuple[str, ...]
    sparse_inputs: tuple[str, ...]
    sources: Annotated[tuple[Source, ...], Meta(min_length=1)]  # the cell is the first
    origins: tuple[tuple[tuple[Index, int], ...], ...]  # each one's frames, as source and line
    first_stage: Stage
    target_names: tuple[str, ...]  # what the live trace's `on` took
    target: str  # the key of the trace that was saved
    targets: dict[str, Target]  # by the name that `on` was given
