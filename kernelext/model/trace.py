"""This module defines `Trace`, the result of tracing a cell, and what a back end makes it from."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from kernelext.model.boundary import Boundary
from kernelext.model.costs import Costs
from kernelext.model.estimate import Estimate
from kernelext.model.modules import Modules, tree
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
    """A loaded trace raises this when it is asked for something that its file doesn't hold."""


class TargetInfo(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        """Return the device's full name, such as "NVIDIA H100"."""

    @property
    def attached(self) -> bool:
        """Return False if the code was generated without that device."""


class Recipe(Protocol):
    """A Recipe compiles an abstract program for one target, with the settings of trace time."""

    @property
    def target(self) -> TargetInfo: ...

    @property
    def stage_names(self) -> tuple[str, ...]:
        """Return the names of the stages that follow those of the Capture."""

    @property
    def findings(self) -> Sequence[Finding]:
        """Return what lowering has found so far."""

    def stage(self, name: str) -> Stage: ...

    def kernels(self) -> tuple[Kernel, ...]: ...

    def kernel_graph(self) -> Stage: ...

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> tuple[Boundary, ...]:
        """Return the buffers between these kernels, given the graph of them."""

    def passes(self) -> Stages: ...

    def on(self, target: str) -> "Recipe": ...


@dataclass(frozen=True)
class FixedRecipe:
    """A FixedRecipe is for a trace that can compile nothing more. It is also its TargetInfo."""

    name: str
    title: str
    attached: bool
    stage_names: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # the message for whatever it is asked, unless a subclass has a better one

    @property
    def target(self) -> TargetInfo:
        return self

    def stage(self, name: str) -> NoReturn:
        raise Unavailable(self.reason)

    def kernels(self) -> NoReturn:
        raise Unavailable(self.reason)

    def kernel_graph(self) -> NoReturn:
        raise Unavailable(self.reason)

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> NoReturn:
        raise Unavailable(self.reason)

    def passes(self) -> NoReturn:
        raise Unavailable(self.reason)

    def on(self, target: str) -> NoReturn:
        raise Unavailable(self.reason)


class Layouts(OnDemand["Layout"]):
    """Layouts maps the label of each sparse input of a trace to its Layout."""

    _noun = "sparse input"

    def __init__(self, readers: Mapping[str, Callable[[], "Layout"]] | None = None) -> None:
        known = dict(readers or {})
        super().__init__(known, lambda label: known[label]())


@dataclass(frozen=True)
class Capture:
    """A Capture is what tracing a cell found, which is the same for every target."""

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
    lists_eager_work: bool = False  # whether `kernels` has what ran outside the compiled graphs
    estimate: Callable[["Trace", Any], Estimate] | None = None  # from a trace and its recipe


class Trace(Result):
    """A Trace is a cell's graph, later stages and kernels, linked to the lines that were typed."""

    # An attribute that is annotated here is saved and loaded, as a dataclass's field is.
    opens_on: str  # the tab that its view opens on
    times: Times | None = None  # `%%bench` measures them
    own_first_stage: Stage | None = None  # if that differs from the first target's
    host: str | None = None  # the engine's machine, under `--on`

    def __init__(self, capture: Capture, recipe: Recipe) -> None:
        self.framework = capture.framework
        self.target = recipe.target.name
        self.target_title = recipe.target.title
        self.attached = recipe.target.attached
        self.targets = capture.targets  # the names that `on` accepts
        self.inputs = capture.inputs
        self.layouts = capture.layouts
        self.sources = capture.sources
        self.origins = capture.origins
        # A cell that was traced once for each kind of device has a first stage for each.
        graph = getattr(recipe, "first_stage", capture.graph)
        self.own_first_stage = None if graph is capture.graph or graph == capture.graph else graph
        self.stages = Stages(
            [graph.name, *capture.derived, *recipe.stage_names],
            lambda name: capture.derived[name]() if name in capture.derived else recipe.stage(name),
            ready=[graph],
        )
        self._capture, self._recipe = capture, recipe
        self._failures: tuple[Finding, ...] = ()
        self._advice: tuple[Finding, ...] = ()
        self._shortfall: tuple[Finding, ...] = ()
        self._family = {self.target: self}
        self.opens_on = graph.name
        self.beside: tuple[Trace, ...] = ()  # the other targets that are displayed with it
        self.as_text = False

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """Generate the kernels on first use. They are in launch order, forward before backward."""
        try:
            kernels = self._recipe.kernels()
        except NotSaved:
            raise  # a gap in a saved file is not a finding about the program
        except Unavailable as error:
            message = f"No kernels for {self.target}. {error}"
            self._failures = (Finding("unavailable", None, message),)
            raise
        self._failures = ()
        self._advice = tuple(self._capture.advice(kernels, lambda: self.kernel_graph))
        return kernels

    @property
    def launches(self) -> int:
        """Count the kernel launches in one run of the cell. A library call counts as one."""
        return sum(map(self.launches_of, self.kernels))

    def launches_of(self, kernel: Kernel) -> int:
        """Count one kernel's launches on the device. A loop of unknown length counts once."""
        is_on_device = self.target == "cpu" or kernel.language != "cpp"
        return is_on_device * kernel.calls * (1 if kernel.runs is None else kernel.runs)

    @property
    def complete(self) -> bool:
        """Say whether all of the cell's work is in `kernels`. If not, a finding says why."""
        try:
            self.kernels  # noqa: B018 - generating them may add findings
        except NotSaved:
            raise
        except Unavailable:
            return False
        gaps = {"incomplete"}
        gaps |= set() if self._capture.lists_eager_work else {"fallback", "graph_break"}
        return gaps.isdisjoint(finding.kind for finding in self.findings)

    @cached_property
    def costs(self) -> Costs:
        """Count FLOPs and bytes by line, and live memory. For PyTorch, this lowers to ATen."""
        if not self._capture.costs:
            raise Unavailable("This trace has no counts of FLOPs or bytes. Use %%trace.")
        return self._capture.costs(self._recipe)

    def ready_costs(self) -> Costs | None:
        """Return `costs` if this trace has any and they need no compiling, or else None."""
        lowered = self.has_kernels or self.stages.computed.keys() & self._recipe.stage_names
        if lowered or self.framework == "jax" or "costs" in vars(self):
            with contextlib.suppress(Unavailable):
                return self.costs
        return None

    @cached_property
    def estimate(self) -> Estimate:
        """Estimate one run's time and memory on the target. This generates the kernels."""
        if not self._capture.estimate:
            raise Unavailable("This trace has no estimate. Use %%kernels.")
        found = self._capture.estimate(self, self._recipe)
        if found.shortfall:
            self._shortfall = (Finding.about("does_not_fit", found.peak_origins, found.shortfall),)
        return found

    def ready_estimate(self) -> Estimate | None:
        """Return `estimate` if this trace has one and it needs no compiling, or else None."""
        if self.has_kernels or self._failures or "estimate" in vars(self):
            with contextlib.suppress(Unavailable):
                return self.estimate
        return None

    @property
    def flops(self) -> int:
        return self.costs.flops

    @property
    def heat(self) -> dict[int, float]:
        """Return measured seconds by origin id. It is empty unless `%%bench` made this trace."""
        return self.times.by_origin(self.kernels, self.costs.work) if self.times else {}

    @cached_property
    def modules(self) -> Modules:
        """Add up launches, work, memory and time by module. This generates the kernels."""
        launches = [self.launches_of(kernel) for kernel in self.kernels]
        estimate, costs = self.ready_estimate(), self.ready_costs()
        times = self.times
        if not times and estimate and estimate.seconds is not None:
            own = estimate.running or estimate.kernels
            times = Times(own, estimate.seconds - sum(own))
        memory = (estimate and estimate.module_bytes) or None
        found = tree(self.kernels, launches, costs.work if costs else {}, times, memory)
        found.measured = bool(self.times)
        return found

    @property
    def has_kernels(self) -> bool:
        """Say whether `kernels` has been computed."""
        return "kernels" in vars(self)

    @cached_property
    def kernel_graph(self) -> Stage:
        """Return the program grouped by kernel. An edge between groups is a buffer in memory."""
        return self._recipe.kernel_graph()

    @property
    def has_kernel_graph(self) -> bool:
        """Say whether `kernel_graph` has been computed."""
        return "kernel_graph" in vars(self)

    @cached_property
    def boundaries(self) -> tuple[Boundary, ...]:
        """Return each buffer that one kernel writes for another, and why they aren't one kernel."""
        return self._recipe.boundaries(self.kernels, self.kernel_graph)

    def ready_boundaries(self) -> tuple[Boundary, ...] | None:
        """Return `boundaries` if this trace has any and they need no compiling, or else None."""
        if self.has_kernels:
            with contextlib.suppress(Unavailable):
                return self.boundaries
        return None

    @cached_property
    def passes(self) -> Stages:
        """Return the program after each compiler pass that changed it, by name and in order."""
        return self._recipe.passes()

    @property
    def saved(self) -> tuple[Saved, ...]:
        """Return the values that the backward pass takes from the forward pass, largest first."""
        stage = self.stages.get("saved")
        return stage.values if isinstance(stage, SavedStage) else ()

    @property
    def collectives(self) -> tuple[Any, ...]:
        """Return the communication between devices in a sharded program."""
        return getattr(self.stages.get("collectives"), "values", ())

    @property
    def findings(self) -> tuple[Finding, ...]:
        later = (*self._advice, *self._shortfall, *self._failures)
        return (*self._capture.findings, *self._recipe.findings, *later)

    def on(self, target: str) -> "Trace":
        """Return the same program for another target. Nothing is traced again, or lowered yet."""
        if target not in self._family:
            other = Trace(self._capture, self._recipe.on(target))
            other._family, other.as_text = self._family, self.as_text
            self._family[target] = other
        return self._family[target]

    @property
    def reached(self) -> dict[str, "Trace"]:
        """Return this trace and those that `on` has made so far, by the name given to `on`."""
        return dict(self._family)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what is computed so far: `.json` for `kernelext.load`, or `.html` for a browser."""
        slots.views().save(self, path)

    def __repr__(self) -> str:
        shown = [*self.inputs[:6], *([f"+{len(self.inputs) - 6} more"] * (len(self.inputs) > 6))]
        return (
            f"Trace({self.framework} for {self.target}{f' on {self.host}' * bool(self.host)}; "
            f"inputs: {', '.join(shown) or 'none'}; stages: {', '.join(self.stages)})"
        )
