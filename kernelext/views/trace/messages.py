"""These are the messages that the explorer is sent. payload.py builds them from a trace."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from kernelext.model import (
    Access,
    Finding,
    Launch,
    Module,
    Node,
    Origin,
    Place,
    Product,
    Resources,
    Value,
)
from kernelext.model.times import Times
from kernelext.views.messages import Listing, Source


class Boundary(Struct):
    producer: str
    consumer: str
    nbytes: int | None
    count: int
    reason: str
    quote: str | None
    line: int | None
    origins: tuple[Origin, ...]
    edges: tuple[tuple[int, int], ...]  # in a kernel graph: the nodes that write and read it


class Estimate(Struct):
    launches: str  # these three are the target's answer, in words
    time: str
    memory: str
    verdict: Literal["", "tight", "over"]
    filled: float | None  # the peak's share of the device's memory
    basis: str
    seconds: float | None
    kernels: tuple[float, ...]  # without the waits for the host, which are next
    waiting: float
    at_least: dict[int, float]  # by its index, the seconds of a kernel that has no time model
    heat: dict[int, float]  # seconds, by the id of an origin
    has_backward: bool
    bounds: list[tuple[str, float]]
    lines: list[tuple[int | None, float]]
    peak: int
    peak_line: int | None
    kinds: list[tuple[str, int, str]]  # each kind's bytes, as a number and in words
    largest: list[tuple[str, str, int, str, tuple[Origin, ...]]]  # what, kind, bytes, origins


class Outlook(Struct):
    """An Outlook is what follows from a target's kernels."""

    estimate: Estimate | None
    boundaries: list[Boundary]


Chain = tuple[Module, ...]  # the modules around an operation, outermost first


class ModuleRow(Struct):
    depth: int
    name: str
    kind: str
    repeats: int
    paths: tuple[str, ...]
    figures: list[tuple[str, float]]  # one for each heading, in words and as a number


class Modules(Struct):
    headings: list[str]
    rows: list[ModuleRow]  # each before its submodules


class Pass(Listing):
    before: str | None  # what it is a difference from
    added: int
    removed: int


class Stage(Listing):
    nodes: tuple[Node, ...]
    terminals: tuple[Node, ...]
    resources: Resources | None
    refused: str | UnsetType = UNSET  # why its nodes were left out
    # In a kernel graph: the group that stands for each launch, and the index of its kernel.
    launches: list[tuple[tuple[str, ...], int]] | UnsetType = UNSET
    kernel_names: list[str] | UnsetType = UNSET  # what each of those kernels does
    boundaries: list[Boundary] | UnsetType = UNSET


Stages = dict[str, Stage | None]  # in order, with None for one that is yet to be computed


class Config(Struct):
    label: str  # the values that tell it from the kernel's other candidates
    resources: Resources | None
    occupancy: float | None
    limited_by: str | None
    limits: dict[str, int]
    problem: str | None
    launch: Launch | None
    accesses: tuple[Access, ...]
    products: tuple[Product, ...]
    tensor_cores: bool | None
    stages: Stages


class Configs(Struct):
    note: str
    names: list[str]  # of the values that get a column
    rows: list[tuple[list[str], Config]]
    shown: int | None  # the row that the kernel's own stages are of, if any


class Kernel(Listing):
    origins: tuple[Origin, ...]
    main: tuple[Origin, ...]
    module: str
    what: str  # these two are its short name
    where: str
    ops: tuple[str, ...]
    backward: bool
    calls: int
    runs: int | None
    eager: bool
    phase: str | None
    bytes_read: int | None
    bytes_written: int | None
    flops: int | None
    launch: Launch | None
    stages: Stages
    choices: Listing | None
    notes: tuple[str, ...]
    is_tuned: bool  # whether it has the next two, which are None until they are computed
    config: Config | None
    configs: Configs | None
    is_editable: bool


class Target(Struct):
    """A Target holds all that differs between one target's column and another's."""

    name: str
    title: str
    attached: bool
    host: str | None  # the engine's machine
    opens_on: str
    findings: tuple[Finding, ...]
    kernels: list[Kernel] | None
    stages: Stages
    times: Times | None
    outlook: Outlook
    extra_tabs: tuple[str, ...]  # those of "estimate" and "passes" that such a trace has
    graph: Stage | None  # its first stage, if the cell was traced again for it and that differs
    is_pending: bool = False  # whether the running cell is still lowering it


class Trace(Struct):
    framework: str
    targets: tuple[str, ...]
    sources: list[Source]
    heat: dict[int, float] | None  # measured seconds, by the id of an origin
    origins: list[tuple[Place, ...]]
    chains: list[Chain]
    chain_of: list[int]  # by the id of an origin
    graph: Stage
    columns: list[Target]


class Costs(Struct):
    flops: int
    nbytes: int
    uncounted: tuple[str, ...]
    lines: list[tuple[int | None, int, int, tuple[Origin, ...]]]  # line, FLOPs, bytes, origins
    peak: int
    line: int | None
    inputs: int
    curve: list[tuple[int, tuple[Origin, ...]]]  # the bytes that are alive at an operation
    arrays: int  # how many are alive at the peak; `alive` has the name, type and bytes of a few
    alive: list[tuple[str, Value, int | None, tuple[Origin, ...]]]
