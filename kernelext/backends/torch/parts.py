"""A cell runs as a sequence of parts: Dynamo's graphs, and stretches of eager operators."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelext.analysis.boundaries import Handover
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.inductor.signature import Places
from kernelext.backends.torch.ledger import Ledger
from kernelext.backends.torch.routine import Routine
from kernelext.backends.torch.sharding.placements import Shards
from kernelext.model import Finding, Kernel, Links, Node, Origin, Stage
from kernelext.model.source import cell_lines
from kernelext.targets.table import Target

Note = tuple[str, tuple[int, ...]]  # a message, and the tags of what it is about


class Written(NamedTuple):
    """This is one buffer, as a node of a kernel graph fills it."""

    node: int
    output: int
    nbytes: int | None


@dataclass
class Flow:
    """A Flow is the buffers that pass between a part's launches, and into and out of the part."""

    handovers: list[Handover] = field(default_factory=list)
    readers: dict[str, list[int]] = field(default_factory=dict)  # nodes, by an input's name
    # By its ATen name, the pieces of each output. A string is an input that it is a view of.
    outputs: dict[str, list[Written | str]] = field(default_factory=dict)
    updates: dict[str, Written] = field(default_factory=dict)  # by an input's name


@dataclass
class Generated:
    """This is what Inductor made of one ATen graph, with tags in place of origins."""

    backward: bool
    stages: dict[str, Stage]
    kernels: list[Kernel] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)  # where the real device could differ
    refusals: list[Note] = field(default_factory=list)  # where the real device would raise
    may_pad: bool = False  # whether the real device would try padding its matrix products
    failure: Note | None = None
    missing: list[Finding] = field(default_factory=list)  # optional hooks
    flow: Flow = field(default_factory=Flow)
    places: Places = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)  # the ATen names of its outputs, in order
    routine: Routine = field(default_factory=Routine)


@dataclass(kw_only=True, eq=False)
class Part:
    """A tag is an index into a Part's `origins`, `groups` and `phases`."""

    groups: tuple[tuple[str, ...], ...]
    origins: tuple[Origin, ...] = ()
    phases: tuple[str | None, ...] = ()
    backward_tags: frozenset[int] = frozenset()  # if it holds a backward pass beside a forward one
    inputs: tuple[str, ...] = ()
    shardings: tuple[str | None, ...] = ()  # of each input that is a DTensor
    outputs: tuple[str, ...] = ()  # labels, where the cell or a transformation gave any
    runs: int = 0  # a function's graph may run many times from one line
    # By the id of a hand-written kernel's launch: each line of that kernel, and its origin.
    written: dict[int, list[tuple[str, Origin]]] = field(default_factory=dict)

    def placed(self, origins: tuple[Origin, ...]) -> tuple[Origin, ...]:
        return tuple(self.origins[origin.id] for origin in origins)

    def links(self, links: Links, offset: int = 0) -> dict[int, tuple[Origin, ...]]:
        return {line + offset: self.placed(origins) for line, origins in links.items()}

    def with_origins(self, kernel: Kernel) -> Kernel:
        tags = [origin.id for origin in kernel.origins]
        return dataclasses.replace(
            kernel,
            links=self.links(kernel.links),
            origins=self.placed(kernel.origins),
            backward=kernel.backward or self.is_backward(kernel.origins),
            runs=kernel.runs and kernel.runs * self.runs,
            phase=self.phases[max(tags)] if tags else next(iter(self.phases), None),
        )

    def is_backward(self, tags: tuple[Origin, ...]) -> bool:
        return bool(tags) and all(tag.id in self.backward_tags for tag in tags)

    def line(self, tags: tuple[int, ...]) -> int | None:
        return next(iter(cell_lines(self.origins[tag] for tag in tags)), None)

    def label(self, node: Node) -> str:
        """Return a node's name, which for an input is the one that the user knows."""
        details = dict(node.details) if node.op in ("input", "output") else {}
        if "gradient of" in details:
            return f"grad {self.inputs[int(details['gradient of'])]}"
        return self.inputs[int(details["position"])] if "position" in details else node.name

    def sharding(self, node: Node) -> str | None:
        """Return a node's placements. A later stage's inputs have those of Dynamo's graph."""
        details = dict(node.details) if node.op == "input" and self.shardings else {}
        return self.shardings[int(details["position"])] if "position" in details else node.sharding

    def finding(self, kind: str, note: Note, generated: Generated) -> Finding:
        """Return a note as a finding, with inputs named as the user names them."""
        message, tags = note
        for node in generated.stages["aten"].terminals:
            message = message.replace(f"`{node.name}`", f"`{self.label(node)}`")
        return Finding.about(kind, (self.origins[tag] for tag in tags), message)


@dataclass(kw_only=True, eq=False)
class Graph(Part):
    """A Graph is one of Dynamo's graphs, as it is called from one place."""

    fx: Stage
    differentiable: bool
    package: Package
    backward: bool  # whether its backward pass is part of the cell
    # By target: the code that an Executable is running, which needn't be generated again.
    running: dict[str, list[Generated]] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class Stretch(Part):
    """A Stretch is the operators that ran eagerly between two graphs, or in all of `--eager`."""

    recorded: Generated
    # By its text, each hand-written kernel's arguments for `emulators.triton.candidates`.
    settled: dict[str, tuple[Any, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Dependence:
    """This is one way in which a cell's work followed the device that it was traced for."""

    scope: str  # "card", or "kind" if any card of that maker gives the same
    line: int | None
    what: str  # it completes "Here ..."


@dataclass(frozen=True)
class Tracing:
    """A Tracing is all that one run of a cell as on one target has found."""

    target: Target
    order: tuple[tuple[Part, bool], ...]  # each part, and whether it runs backward, as first met
    first_stage: Stage
    findings: tuple[Finding, ...]
    dependences: tuple[Dependence, ...] = ()
    is_eager: bool = False
    ledger: Ledger = field(default_factory=Ledger)
    shards: Shards = field(default_factory=Shards)

    @property
    def graphs(self) -> list[Graph]:
        return [part for part, backward in self.order if isinstance(part, Graph) and not backward]

    def differences(self, target: Target) -> list[Dependence]:
        """List what could have gone another way if the cell had been traced for that target."""
        if target.kind != self.target.kind:
            return list(self.dependences)
        is_same = target.card == self.target.card
        return [each for each in self.dependences if each.scope == "card" and not is_same]
