"""These records describe a Triton kernel's candidates, between the notebook and the helper."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelext.backends.torch.triton.locations import Located
from kernelext.model import Config, Launch


class Candidate(NamedTuple):
    """A Candidate is one way to compile a kernel. It exists only in the helper process."""

    values: dict[str, Any]
    job: Callable[[], tuple[Any, Any, dict[str, Any]]]  # Triton's ASTSource, GPUTarget and options
    filename: str  # the file whose lines are those of the kernel's text
    grid: tuple[int, ...] | None = None
    scalars: Mapping[str, int] = {}  # the integer arguments whose values are known


class Lister(NamedTuple):
    """A Lister names a function that returns a kernel's Candidates in the helper process."""

    function: str  # "module:function"
    arguments: tuple[Any, ...]  # results are cached by their pickle


class Compiled(NamedTuple):
    """This is the helper's answer for one candidate. Its lines aren't yet linked to origins."""

    config: Config
    stages: dict[str, Located]  # empty if it doesn't compile
    sectors: tuple[int, ...] = ()  # what each of its accesses fetches, relative to the others


@dataclass(frozen=True)
class Call(Launch):
    """A Call is a launch as Inductor's wrapper makes it, with the integers that it passes."""

    scalars: dict[str, int] = field(default_factory=dict, compare=False)


class Template(str):
    """A Template is an entry of `Kernel.choices`, with the code that the card would time."""

    text: str
    values: dict[str, Any]
    grid: tuple[int, ...]
