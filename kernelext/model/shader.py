"""This module defines the result of `%%metal`: a cell of hand-written Metal, compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from kernelext.model.source import CELL, Finding, Origin, Place, Source
from kernelext.model.stage import Kernel, Links, Stage
from kernelext.model.trace import Capture, FixedRecipe, Trace
from kernelext.support.errors import Unavailable


@dataclass(frozen=True)
class Definition:
    """A Definition is one kernel of the cell."""

    name: str
    # Each argument's type and name, in a call's order. None if only Apple's compiler has seen them.
    arguments: tuple[tuple[str, str], ...] | None
    lines: range
    template: str | None = None  # such as "scale<half>"


class _Written(FixedRecipe):
    def on(self, target: str) -> NoReturn:
        raise Unavailable(f"Hand-written Metal can't be compiled for {target}.")


class Shader(Trace):
    """A Shader holds each kernel's callable in `functions`, and as an attribute too."""

    def __init__(
        self,
        source: Source,
        definitions: Sequence[Definition],
        functions: dict[str, Callable[..., None]],
        emulated: bool,
        findings: tuple[Finding, ...] = (),
    ) -> None:
        self.definitions, self.functions, self.emulated = tuple(definitions), functions, emulated
        text = dict(source.lines)
        origins = {n: Origin(at, (Place(CELL, n),)) for at, n in enumerate(text)}

        def listing(lines: Sequence[int]) -> tuple[str, Links]:
            links = {at: (origins[n],) for at, n in enumerate(lines, 1)}
            return "\n".join(text[n] for n in lines), links

        stage = Stage("metal", "metal", *listing(list(text)))
        super().__init__(
            Capture("torch", (), (source,), tuple(origins.values()), stage, findings, ("metal",)),
            _Written("metal", "Apple GPU", not emulated, reason="Hand-written Metal has no graph."),
        )
        self.kernels = tuple(
            Kernel(each.name, "metal", *listing(each.lines), tuple(origins[n] for n in each.lines))
            for each in definitions
        )

    def __getattr__(self, name: str) -> Callable[..., None]:
        functions: dict[str, Callable[..., None]] = vars(self).get("functions", {})
        if name not in functions:
            raise AttributeError(f"No kernel is named {name!r}. There are: {', '.join(functions)}.")
        return functions[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.functions]

    def __repr__(self) -> str:
        return f"Shader({', '.join(self.functions)}{'; emulated on the CPU' * self.emulated})"
