"""The result of inspecting a cell."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from kernelext.model.costs import Costs
from kernelext.model.result import Result
from kernelext.model.saved import Saved, SavedStage
from kernelext.model.source import Finding, Origin, Source
from kernelext.model.stage import Kernel, OnDemand, Stage, Stages
from kernelext.model.times import Times
from kernelext.support import slots
from kernelext.support.errors import Unavailable

if TYPE_CHECKING:
    from kernelext.model.sparse.layout import Layout


class NotSaved(Unavailable):
    """What a saved trace's file doesn't hold."""


class TargetInfo(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        """Such as "NVIDIA H100"."""

    @property
    def attached(self) -> bool:
        """False if the code was generated without that device."""


class Recipe(Protocol):
    """An abstract program and its compiler's settings, bound for one target."""

    @property
    def target(self) -> TargetInfo: ...

    @property
    def stage_names(self) -> tuple[str, ...]:
        """The stages after the front end's own."""

    @property
    def findings(self) -> Sequence[Finding]:
        """What lowering has found so far."""

    def stage(self, name: str) -> Stage: ...

    def kernels(self) -> tuple[Kernel, ...]: ...

    def kernel_graph(self) -> Stage: ...

    def on(self, target: str) -> "Recipe": ...


class Layouts(OnDemand["Layout"]):
    """A trace's sparse inputs, by label."""

    _noun = "sparse input"

    def __init__(self, readers: Mapping[str, Callable[[], "Layout"]] | None = None) -> None:
        known = dict(readers or {})
        super().__init__(known, lambda label: known[label]())


@dataclass(frozen=True)
class Capture:
    """What the front end saw, which is the same for every target."""

    framework: str
    inputs: tuple[str, ...]
    sources: tuple[Source, ...]
    origins: tuple[Origin, ...]
    graph: Stage
    findings: tuple[Finding, ...]
    targets: tuple[str, ...]
    layouts: Layouts = field(default_factory=Layouts)
    derived: Mapping[str, Callable[[], Stage]] = field(default_factory=dict)  # further stages
    costs: Callable[[Any], Costs] | None = None  # from a target's recipe
    # This makes findings from a target's kernels, and a function that returns their graph.
    advice: Callable[[Sequence[Kernel], Callable[[], Stage]], Iterable[Finding]] = lambda *_: ()


class Trace(Result):
    """A cell's graph, its later stages and its kernels, linked to the lines that were typed."""

    # An attribute that is annotated here is saved and loaded, as a dataclass's field is.
    opens_on: str  # the tab that its view opens on
    times: Times | None = None  # `%%bench` measures them

    def __init__(self, capture: Capture, recipe: Recipe) -> None:
        self.framework = capture.framework
        self.target = recipe.target.name
        self.target_title = recipe.target.title
        self.attached = recipe.target.attached
        self.targets = capture.targets  # what `on` takes
        self.inputs = capture.inputs
        self.layouts = capture.layouts
        self.sources = capture.sources
        self.origins = capture.origins
        graph = capture.graph
        self.stages = Stages(
            [graph.name, *capture.derived, *recipe.stage_names],
            lambda name: capture.derived[name]() if name in capture.derived else recipe.stage(name),
            ready=[graph],
        )
        self._capture, self._recipe = capture, recipe
        self._failures: tuple[Finding, ...] = ()
        self._advice: tuple[Finding, ...] = ()
        self._family = {self.target: self}
        self.opens_on = graph.name
        self.beside: tuple[Trace, ...] = ()  # the other targets that are displayed with it
        self.as_text = False

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """In launch order, forward before backward. Generated on first use."""
        try:
            kernels = self._recipe.kernels()
        except NotSaved:
            raise  # which is no finding about the program
        except Unavailable as error:
            self._failures = (
                Finding("unavailable", None, f"No kernels for {self.target}. {error}"),
            )
            raise
        self._failures = ()
        self._advice = tuple(self._capture.advice(kernels, lambda: self.kernel_graph))
        return kernels

    @cached_property
    def costs(self) -> Costs:
        """FLOPs and bytes by line, and the memory that is alive. PyTorch's need the ATen graphs."""
        if not self._capture.costs:
            raise Unavailable("This trace has no counts of FLOPs or bytes. Use %%trace.")
        return self._capture.costs(self._recipe)

    def ready_costs(self) -> Costs | None:
        """`costs`, if this trace has any and they need no compiling."""
        lowered = self.has_kernels or self.stages.computed.keys() & self._recipe.stage_names
        if lowered or self.framework == "jax" or "costs" in vars(self):
            with contextlib.suppress(Unavailable):
                return self.costs
        return None

    @property
    def flops(self) -> int:
        return self.costs.flops

    @property
    def heat(self) -> dict[int, float]:
        """Measured seconds, by the id of an origin. Empty unless `%%bench` made this trace."""
        return self.times.by_origin(self.kernels, self.costs.work) if self.times else {}

    @property
    def has_kernels(self) -> bool:
        """Whether `kernels` has been computed."""
        return "kernels" in vars(self)

    @cached_property
    def kernel_graph(self) -> Stage:
        """The program grouped by kernel: an edge between two groups is a buffer in memory."""
        return self._recipe.kernel_graph()

    @property
    def has_kernel_graph(self) -> bool:
        """Whether `kernel_graph` has been computed."""
        return "kernel_graph" in vars(self)

    @property
    def saved(self) -> tuple[Saved, ...]:
        """The values that the backward pass takes from the forward pass, largest first."""
        stage = self.stages.get("saved")
        return stage.values if isinstance(stage, SavedStage) else ()

    @property
    def collectives(self) -> tuple[Any, ...]:
        """The communication between devices in a sharded program."""
        return getattr(self.stages.get("collectives"), "values", ())

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._capture.findings, *self._recipe.findings, *self._advice, *self._failures)

    def on(self, target: str) -> "Trace":
        """The same program for another target. Nothing is traced again, or lowered yet."""
        if target not in self._family:
            other = Trace(self._capture, self._recipe.on(target))
            other._family, other.as_text = self._family, self.as_text
            self._family[target] = other
        return self._family[target]

    @property
    def reached(self) -> dict[str, "Trace"]:
        """This trace and those that `on` has made so far, by the name that each was asked for."""
        return dict(self._family)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what is computed so far: `.json` for `kernelext.load`, or `.html` for a browser."""
        slots.views().save(self, path)

    def __repr__(self) -> str:
        shown = [*self.inputs[:6], *([f"+{len(self.inputs) - 6} more"] * (len(self.inputs) > 6))]
        return (
            f"Trace({self.framework} for {self.target}; inputs: {', '.join(shown) or 'none'}; "
            f"stages: {', '.join(self.stages)})"
        )
