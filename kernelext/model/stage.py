"""This module defines stages and kernels, which are a compiler's text with each line's origins."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from kernelext.model.graph import Node
from kernelext.model.source import FromSource, Origin, cell_lines
from kernelext.model.work import Work
from kernelext.support.errors import Unavailable

Links = Mapping[int, tuple[Origin, ...]]  # by 1-based line of the text
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Listing:
    name: str
    language: str
    text: str
    links: Links

    def lines_for(self, cell_line: int) -> list[int]:
        """Return the 1-based lines of `text` that came from that line of the cell."""
        return sorted(n for n, origins in self.links.items() if cell_line in cell_lines(origins))


@dataclass(frozen=True)
class Resources:
    """Resources are what one thread and one block of a compiled GPU kernel take."""

    registers: int
    spills: int  # 32-bit registers spilled to memory
    shared_bytes: int


@dataclass(frozen=True)
class Launch:
    """A Launch has a `grid` that counts programs of `group` threads, or in Metal just threads."""

    grid: tuple[int, ...]
    group: tuple[int, ...] | None = None  # None where the runtime picks
    shared_bytes: int | None = None
    candidates: int = 1  # how many configurations the GPU would autotune over; this is the first

    def __str__(self) -> str:
        parts = [f"grid {'x'.join(map(str, self.grid))}"]
        parts += [f"group {'x'.join(map(str, self.group))}"] if self.group else []
        parts += [f"{self.shared_bytes} B shared"] if self.shared_bytes else []
        return ", ".join(parts)


@dataclass(frozen=True, repr=False)
class Stage(Listing):
    """A Stage is the program at one step of compilation. If it is only text, `nodes` is empty."""

    nodes: tuple[Node, ...] = ()
    terminals: tuple[Node, ...] = ()  # op is "input", "constant", "argument" or "output"
    resources: Resources | None = None  # of a GPU kernel's compiled stages

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, {len(self.nodes)} nodes, {len(self.text.splitlines())} lines)"


class OnDemand(Mapping[str, T]):
    """This maps names to values that are computed on first use. Listing them computes none."""

    _noun: ClassVar[str]

    def __init__(self, names: Iterable[str], compute: Callable[[str], T]) -> None:
        self._names = tuple(names)
        self._compute = compute
        self.computed: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(f"no {self._noun} {name!r}; there are: {', '.join(self) or 'none'}")
        if name not in self.computed:
            self.computed[name] = self._compute(name)
        return self.computed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._names)})"


_NO_STAGES: dict[str, Stage] = {}


class Stages(OnDemand[Stage]):
    _noun = "stage"

    def __init__(
        self,
        names: Iterable[str] = (),
        compute: Callable[[str], Stage] = _NO_STAGES.__getitem__,
        ready: Iterable[Stage] = (),
    ) -> None:
        super().__init__(names, compute)
        self.computed |= {stage.name: stage for stage in ready}


@dataclass(frozen=True, repr=False)
class Kernel(Listing, FromSource):
    """A Kernel is code that a compiler generated or, with language "library", a library call."""

    origins: tuple[Origin, ...] = ()
    ops: tuple[str, ...] = ()  # the operations fused into it
    backward: bool = False
    calls: int = 1  # how many places in the program launch it
    bytes_read: int | None = None  # per call; None where sizes are symbolic
    bytes_written: int | None = None
    flops: int | None = None  # per call
    launch: Launch | None = None
    stages: Stages = field(default_factory=Stages, compare=False)
    runs: int | None = 1  # how often a loop runs each of those places; None if that isn't known
    eager: bool = False  # whether it is an operator that runs outside any compiled graph
    phase: str | None = None  # "prefill", "decode" or "optimizer"
    choices: tuple[str, ...] = ()  # what `max-autotune` would time in its place; this is the first
    work: Work | None = field(default=None, compare=False)  # what its time is estimated from
    _cells: Callable[[], tuple[str, str]] | None = field(default=None, compare=False)

    @property
    def is_editable(self) -> bool:
        """Say whether it has `cells`."""
        return self._cells is not None

    def cells(self) -> tuple[str, str]:
        """Return two cells' texts: the kernel to edit, and a launch that checks its results."""
        if self._cells is None:
            raise Unavailable(
                f"`{self.name}` can't be edited. That needs a Triton or Metal kernel of a PyTorch "
                "cell that was traced in this notebook."
            )
        return self._cells()

    @property
    def resources(self) -> Resources | None:
        """Return its registers, spills and shared memory. For a Triton kernel, this compiles it."""
        return self.stages[list(self.stages)[-1]].resources if self.stages else None

    def __repr__(self) -> str:
        backward = ", backward" if self.backward else ""
        return f"Kernel({self.name!r}, {self.language!r}, lines={list(self.lines)}{backward})"
