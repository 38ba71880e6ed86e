"""This module keeps a cell's parts in the order in which they first run."""

import collections
import re
from collections.abc import Callable, Iterable
from typing import Any

from kernelext.backends.torch import advice, joining
from kernelext.backends.torch.eager.sites import Phases, Site, Sites
from kernelext.backends.torch.ledger import Ledger
from kernelext.backends.torch.parts import Dependence, Graph, Part, Stretch, Tracing
from kernelext.backends.torch.sharding import placements
from kernelext.backends.torch.sharding.placements import Shards
from kernelext.cell.reach import Reach
from kernelext.cell.sources import Frame, Sources
from kernelext.model import Finding, Module, Origin
from kernelext.targets.table import Target

_BY_CARD = re.compile(r"_scaled_(dot_product|mm|grouped_mm)")


class Timeline:
    def __init__(
        self, target: Target, sources: Sources, reach: Reach, labels: dict[int, str]
    ) -> None:
        self.target, self.sources, self.labels = target, sources, labels
        self.order: dict[tuple[Part, bool], None] = {}  # with whether it runs backward
        self.inputs: dict[str, None] = {}
        self.dependences: list[Dependence] = []
        self.ledger = Ledger(target.device_type)
        self.sites, self.phases = Sites(reach), Phases()
        self.end_stretch: Callable[[], None] = lambda: None  # a Recorder sets this
        self.has_autocast = False
        self.shards = Shards()
        self._counts: collections.Counter[Any] = collections.Counter()

    def hold_shards(self, reach: Reach) -> None:
        """Note the notebook's DTensors. An eager operator gets only their pieces."""
        for label, tensor in reach.arrays["torch"].values():
            if placements.is_dtensor(type(tensor)):
                self.labels[id(placements.local(tensor))] = label
                self.shards.add(label, tensor)

    def origin(self, op: str, frames: tuple[Frame, ...], modules: tuple[Module, ...]) -> Origin:
        """Return an operation's origin. Its like in a run for another target gets the same one."""
        self._counts[key := (op, self.sources.places(frames), modules)] += 1
        return self.sources.shared_operation(self._counts[key], op, frames, modules)

    def kernel_lines(
        self, lines: Iterable[tuple[str, str, int]], site: Site
    ) -> list[tuple[str, Origin]]:
        """Give an origin to each line of a hand-written kernel that is launched from there."""
        return [
            (text, self.origin("", (*site.frames, (file, line)), site.modules))
            for text, file, line in lines
        ]

    def add(self, graph: Graph, backward: bool) -> None:
        graph.backward |= backward
        if (graph, backward) not in self.order:
            self.end_stretch()
            self.order[graph, backward] = None

    def depends(self, scope: str, frames: Iterable[Frame], what: str) -> None:
        if all((each.scope, each.what) != (scope, what) for each in self.dependences):
            self.dependences.append(Dependence(scope, self.sources.cell_line(frames), what))

    def tracing(self, findings: Iterable[Finding], is_eager: bool = False) -> Tracing:
        """Return the result. The backward graphs of `--grad` never ran, so they come last."""
        self.end_stretch()
        self.ledger.close()
        for part, _ in reversed(list(self.order)):
            if isinstance(part, Graph) and part.backward:
                self.add(part, True)
        for part, _ in self.order:
            for kernel in part.recorded.kernels if isinstance(part, Stretch) else ():
                chosen = _BY_CARD.search(kernel.name)  # the others are alike on a maker's cards
                what = f"it ran `{kernel.name}` eagerly" if chosen else "it ran operators eagerly"
                if all(each.what != what for each in self.dependences):
                    line = part.line(tuple(origin.id for origin in kernel.origins))
                    self.dependences.append(Dependence("card" if chosen else "kind", line, what))
        order, findings = tuple(self.order), list(findings)
        first = joining.first_stage(order, is_eager)
        findings += () if is_eager else advice.of(first, findings.copy(), self.has_autocast)
        found = tuple(dict.fromkeys(findings))
        dependences = tuple(self.dependences)
        return Tracing(
            self.target, order, first, found, dependences, is_eager, self.ledger, self.shards
        )
