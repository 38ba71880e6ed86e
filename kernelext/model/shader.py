"""This module defines the result of `%%metal` and `%%triton`: a cell of hand-written kernels."""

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
    template: str | None = None  # such as "scale<half>", or for Triton how it is tuned


class _Written(FixedRecipe):
    def on(self, target: str) -> NoReturn:
        if self.name == "metal":
            raise Unavailable(f"Hand-written Metal can't be compiled for {target}.")
        raise Unavailable(
            f"Triton compiles for a launch's types. Put %%kernels -t {target} on one."
        )


class Shader(Trace):
    """A Shader holds each kernel's callable in `functions`, and as an attribute too."""

    def __init__(
        self,
        source: Source,
        definitions: Sequence[Definition],
        functions: dict[str, Callable[..., None]],
        emulated: bool,
        findings: tuple[Finding, ...] = (),
        language: str = "metal",
    ) -> None:
        self.language = language
        target, title = ("metal", "Apple GPU") if language == "metal" else ("cuda", "GPU")
        reason = f"Hand-written {language.title()} has no graph."
        self.definitions, self.functions, self.emulated = tuple(definitions), functions, emulated
        text = dict(source.lines)
        origins = {n: Origin(at, (Place(CELL, n),)) for at, n in enumerate(text)}

        def listing(lines: Sequence[int]) -> tuple[str, Links]:
            links = {at: (origins[n],) for at, n in enumerate(lines, 1)}
            return "\n".join(text[n] for n in lines), links

        stage = Stage(language, language, *listing(list(text)))
        super().__init__(
            Capture("torch", (), (source,), tuple(origins.values()), stage, findings, (target,)),
            _Written(target, title, not emulated, reason=reason),
        )
        self.kernels = tuple(
            Kernel(each.name, language, *listing(each.lines), tuple(origins[n] for n in each.lines))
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
