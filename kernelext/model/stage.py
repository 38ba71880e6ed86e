"""This module defines stages and kernels, which are a compiler's text with each line's origins."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from kernelext.model.access import Access, Accesses, Product
from kernelext.model.graph import Node
from kernelext.model.source import Frame, FromSource, Origin, cell_lines
from kernelext.model.work import Work
from kernelext.support import slots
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


_NOTHING: dict[str, Any] = {}


class Stages(OnDemand[Stage]):
    _noun = "stage"

    def __init__(
        self,
        names: Iterable[str] = (),
        compute: Callable[[str], Stage] = _NOTHING.__getitem__,
        ready: Iterable[Stage] = (),
    ) -> None:
        super().__init__(names, compute)
        self.computed |= {stage.name: stage for stage in ready}


@dataclass(frozen=True)
class Config:
    """A Config is one of a Triton kernel's autotuning candidates, compiled for one card."""

    values: dict[str, bool | int | float | str | None]  # with num_warps and num_stages
    registers: int | None = None  # these three are None if it doesn't compile
    spills: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = 0.0  # None on an attached card whose rules aren't known
    limited_by: str | None = None  # the key of the least of `limits`
    problem: str | None = None  # why it can't launch
    limits: dict[str, int] = field(default_factory=dict, repr=False)  # blocks on a core
    launch: Launch | None = field(default=None, repr=False)
    accesses: tuple[Access, ...] = field(default=(), repr=False)
    products: tuple[Product, ...] = field(default=(), repr=False)
    unread: str | None = field(default=None, repr=False)  # why those two are missing
    tensor_cores: bool | None = field(default=None, repr=False)
    stages: Stages = field(default_factory=Stages, compare=False, repr=False)

    @property
    def fits(self) -> bool:
        """Say whether it compiles, and the card can launch it."""
        return self.problem is None


class Configs(tuple[Config, ...]):
    """These are a kernel's candidates in the autotuner's order. They print as a table."""

    title = ""  # the kernel and the card

    def titled(self, kernel: str, target: str) -> "Configs":
        self.title = f"{kernel} on {target}"
        return self

    def __repr__(self) -> str:
        return str(slots.views().load("configs:configs_text")(self))

    def _repr_html_(self) -> str:
        return str(slots.views().load("configs:configs_html")(self))


class Tuning(OnDemand[Any]):
    """This holds a Triton kernel's "config" and "configs". Any other kernel's holds neither."""

    _noun = "result"

    def __init__(self, compute: Callable[[str], Any] | None = None) -> None:
        super().__init__(("config", "configs") if compute else (), compute or _NOTHING.__getitem__)


# A library call also stands for the views and casts around the operation that it is made for.
_LEADS = re.compile(r"mm|matmul|linear|dot|conv(?!ert)|einsum|attention|norm|embed|sort|lstm|gru")


def common_path(paths: Sequence[str]) -> str:
    """Name several modules at once. A number in which they differ becomes a star."""
    calls = dict.fromkeys(re.sub(r" #\d+", "", path) for path in paths) if paths[1:] else paths
    split = [re.split(r"(\d+)", path) for path in calls]
    alike = [parts for parts in split if parts[::2] == split[0][::2]]
    name = "".join(each[0] if len(set(each)) == 1 else "*" for each in zip(*alike, strict=True))
    return name + f" and {len(split) - len(alike)} more" * (len(alike) < len(split))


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
    notes: tuple[str, ...] = ()  # sentences on how the real device's kernel could differ
    work: Work | None = field(default=None, compare=False)  # what its time is estimated from
    _cells: Callable[[], tuple[str, str]] | None = field(default=None, compare=False)
    _tuning: Tuning = field(default_factory=Tuning, compare=False)

    @cached_property
    def main(self) -> tuple[Origin, ...]:
        """Return the operations of the source line that most of it comes from, in every layer."""
        weights: collections.Counter[object] = collections.Counter()
        for origins in dict.fromkeys(self.links.values()) if self.language == "library" else ():
            weights.update(origin.site for origin in origins if _LEADS.search(origin.op))
        for origins in () if self.language == "library" else self.links.values():
            weights.update({origin.site for origin in origins})
        # Of lines that weigh the same, the last is the one whose result it writes.
        sites = [origin.site for origin in reversed(self.origins)]
        heaviest = max(sites, key=lambda site: weights[site], default=None)
        return tuple(origin for origin in self.origins if origin.site == heaviest)

    @property
    def frame(self) -> Frame | None:
        """Return the file and line of `main`, in the cell or in the model's own source."""
        return next((origin.where for origin in self.main), None)

    @property
    def module(self) -> str:
        """Return the module of `main`. For several layers, that is one such as "h[*].mlp"."""
        return common_path(list(dict.fromkeys(o.module for o in self.main if o.module)))

    @property
    def has_configs(self) -> bool:
        """Say whether it has `configs`, without compiling them."""
        return bool(self._tuning)

    @property
    def configs(self) -> Configs:
        """Compile each autotuning candidate. Only a Triton kernel of PyTorch's has any."""
        return self._tuning["configs"] if self._tuning else Configs()

    @property
    def config(self) -> Config | None:
        """Compile the candidate that `stages` shows, which is the first that can launch."""
        return self._tuning["config"] if self._tuning else None

    @property
    def accesses(self) -> Accesses:
        """Return the loads and stores of `config`. They are read only for a Triton kernel."""
        if (config := self._compiled()) and config.unread:
            raise Unavailable(config.unread)
        return Accesses(config.accesses if config else ())

    @property
    def tensor_cores(self) -> bool | None:
        """Say whether `config` has tensor cores' instructions. Its `products` say why not."""
        config = self._compiled()
        return config.tensor_cores if config else None

    def ready(self, name: str) -> Any:
        """Return "config" or "configs" if that needs no compiling, or else None."""
        return self._tuning.computed.get(name)

    def _compiled(self) -> Config | None:
        if (config := self.config) and config.registers is None:
            raise Unavailable(config.problem)
        return config

    @property
    def is_editable(self) -> bool:
        """Say whether it has `cells`."""
        return self._cells is not None

    def cells(self) -> tuple[str, str]:
        """Return two cells' texts: the kernel to edit, and a launch that checks its results."""
        if self._cells is None:
            raise Unavailable(
                f"`{self.name}` can't be edited. That needs a Triton or Metal kernel that Inductor "
                "generated for a cell of this notebook."
            )
        return self._cells()

    @property
    def resources(self) -> Resources | None:
        """Return its registers, spills and shared memory. For a Triton kernel, this compiles it."""
        return self.stages[list(self.stages)[-1]].resources if self.stages else None

    def __repr__(self) -> str:
        backward = ", backward" if self.backward else ""
        return f"Kernel({self.name!r}, {self.language!r}, lines={list(self.lines)}{backward})"
