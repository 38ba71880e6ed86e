"""The result of inspecting a cell."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from kernelext.model.source import Finding, Origin, Source
from kernelext.model.stage import Kernel, Stage, Stages


class Recipe(Protocol):
    """An abstract program and its compiler's settings, bound for one target."""

    @property
    def stage_names(self) -> tuple[str, ...]:
        """The stages after the front end's own."""

    @property
    def findings(self) -> Sequence[Finding]:
        """What lowering has found so far."""

    def stage(self, name: str) -> Stage: ...

    def kernels(self) -> tuple[Kernel, ...]: ...


class Trace:
    """A cell's graph, its later stages and its kernels, linked to the lines that were typed."""

    def __init__(
        self,
        *,
        framework: str,
        target: str,
        inputs: tuple[str, ...],
        sources: tuple[Source, ...],
        origins: tuple[Origin, ...],
        graph: Stage,
        findings: tuple[Finding, ...],
        recipe: Recipe,
    ) -> None:
        self.framework = framework
        self.target = target
        self.inputs = inputs
        self.sources = sources
        self.origins = origins
        self.stages = Stages([graph.name, *recipe.stage_names], recipe.stage, ready=[graph])
        self._findings = findings
        self._recipe = recipe
        # How it displays: the tab that opens first, and whether as plain text.
        self.opens_on = graph.name
        self.as_text = False

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """In launch order, forward before backward. Generated on first use."""
        return self._recipe.kernels()

    @property
    def has_kernels(self) -> bool:
        """Whether `kernels` has been computed."""
        return "kernels" in vars(self)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._findings, *self._recipe.findings)

    def note(self, kind: str, message: str) -> None:
        """Add a finding about the whole cell."""
        self._findings += (Finding(kind, None, message),)

    def __repr__(self) -> str:
        shown = [*self.inputs[:6], *([f"+{len(self.inputs) - 6} more"] * (len(self.inputs) > 6))]
        return (
            f"Trace({self.framework} for {self.target}; inputs: {', '.join(shown) or 'none'}; "
            f"stages: {', '.join(self.stages)})"
        )

    def _ipython_display_(self) -> None:
        # Imported here so that data flows one way, and a script never loads the widget stack.
        from kernelext.views import show_trace

        show_trace(self)
