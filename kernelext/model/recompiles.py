"""This module defines the result of `%%recompiles`: what a cell compiled, and why."""

from dataclasses import dataclass, field

from kernelext.model.source import Finding, Source
from kernelext.model.stage import Stage
from kernelext.model.trace import Capture, FixedRecipe, Trace

_NO_GRAPHS = "%%recompiles keeps no graphs. For those and kernels, use %%kernels."
_AS_IT_RAN = FixedRecipe("notebook", "the cell as it ran", True, reason=_NO_GRAPHS)


@dataclass(frozen=True)
class Change:
    """A Change is one difference between a call and the nearest one that was already compiled."""

    what: str  # "shape", "dtype", "weak type", "static value", ...
    name: str  # the argument, attribute or setting as the user writes it, if there is one
    before: str = ""  # either is empty where the framework doesn't say
    after: str = ""


@dataclass(frozen=True)
class Compilation:
    framework: str
    function: str
    line: int | None  # of the call
    arguments: str  # such as "x: float32[2], n=3"
    changes: tuple[Change, ...] = ()  # none for a first compilation
    internal: bool = False  # one of JAX's own operations, run outside `jit`
    seconds: float = field(default=0.0, repr=False, compare=False)


@dataclass(frozen=True)
class Cause(Finding):
    """A Cause is a finding and its fix. Its `message` has no time in it, to be reproducible."""

    summary: str = field(default="", repr=False)
    fix: str = field(default="", repr=False)
    details: str = field(default="", repr=False)  # the compiler's own words
    count: int = field(default=0, repr=False)  # of recompiles; graphs split by a break count once
    compilations: tuple[Compilation, ...] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.compilations)


class Recompiles(Trace):
    """Recompiles lists `compilations` of the user's functions, and `operations` of JAX's own."""

    def __init__(
        self,
        sources: tuple[Source, ...],
        compiled: tuple[Compilation, ...],
        causes: tuple[Cause, ...],
        seconds: float,
        stopped_by: str | None = None,
    ) -> None:
        self.compilations = tuple(each for each in compiled if not each.internal)
        self.operations = tuple(each for each in compiled if each.internal)
        self.causes = causes  # the same as `findings`, but typed as Cause
        self.seconds = seconds  # of the whole cell
        self.stopped_by = stopped_by  # the name of the exception, if the cell didn't finish
        framework = "+".join(sorted({each.framework for each in compiled})) or "none"
        text = "\n".join(f"{each.function}({each.arguments})" for each in self.compilations)
        listing = Stage("compilations", "text", text, {})
        super().__init__(Capture(framework, (), sources, (), listing, causes, ()), _AS_IT_RAN)

    def __repr__(self) -> str:
        again = sum(bool(each.changes) for each in self.compilations)
        return (
            f"Recompiles({len(self.compilations)} compiled, {again} of them again; "
            f"findings: {len(self.findings)})"
        )
