"""This module adds up a trace's launches, work, memory and time for each module of its model."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kernelext.model.source import Module
from kernelext.model.stage import Kernel, common_path
from kernelext.model.times import Times
from kernelext.support import slots

_NUMBER = re.compile(r"( #\d+|\[\d+\]|_\d+)$")
_LEAST_LEAVES = 3  # two layers with nothing inside them are more often a pair than a repeat
_LEAST_SECONDS = 1e-9
_FIGURES = ("launches", "flops", "nbytes", "memory", "seconds")

Chain = tuple[Module, ...]


@dataclass(frozen=True)
class ModuleRow:
    """A ModuleRow is a module, or a run of like ones. Its figures include its submodules'."""

    name: str  # as its parent names it, such as "layers[*]"
    kind: str
    paths: tuple[str, ...]  # of the modules that it stands for; empty for work outside them all
    repeats: int  # how many of them each of its parent's modules has
    launches: int
    flops: int
    nbytes: int  # that its kernels read and write
    memory: int | None  # alive at the estimated peak
    seconds: float | None
    children: tuple["ModuleRow", ...] = field(default=(), repr=False)


class Modules(tuple[ModuleRow, ...]):
    """These are the outermost modules, in the order in which they run. They print as a tree."""

    measured = False  # whether their times are measured, and not estimated

    def walk(self) -> Iterator[tuple[int, ModuleRow]]:
        """Yield every row with its depth, each before its children."""
        pending = [(0, row) for row in reversed(self)]
        while pending:
            yield (last := pending.pop())
            pending += [(last[0] + 1, row) for row in reversed(last[1].children)]

    def __repr__(self) -> str:
        return str(slots.views().load("trace.modules:modules_text")(self))

    def _repr_html_(self) -> str:
        return str(slots.views().load("trace.modules:modules_html")(self))


@dataclass
class _Tally:
    kind: str = ""
    figures: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_FIGURES, 0))
    children: dict[str, "_Tally"] = field(default_factory=dict)  # by path

    def add(self, chain: Chain, figure: str, amount: float) -> None:
        tally = self
        for module in chain:
            tally = tally.children.setdefault(module.path, _Tally(module.kind))
            tally.figures[figure] += amount


def tree(
    kernels: Sequence[Kernel],
    runs: Sequence[int],
    work: Mapping[int, float],
    times: Times | None,
    memory: Mapping[str, int] | None,
) -> Modules:
    """`runs` are by kernel, `work` by origin, and `memory` by the innermost module's path.

    A fused kernel's work is shared among its operations, and each launch counts at its main one.
    """
    root, outside = _Tally(), (Module("", ""),)
    origins = dict(sorted({o.id: o for kernel in kernels for o in kernel.origins}.items()))
    chains = {at: origin.modules or outside for at, origin in origins.items()}
    by_path = {m.path: each[: at + 1] for each in chains.values() for at, m in enumerate(each)}
    for chain in by_path.values():
        root.add(chain, "launches", 0)  # so that they are in the order of the first stage
    for kernel, count in zip(kernels, runs, strict=True):
        mains = list(dict.fromkeys(chains[origin.id] for origin in kernel.main)) or [outside]
        for at, chain in enumerate(mains):
            root.add(chain, "launches", count // len(mains) + (at < count % len(mains)))
    pairs = list(zip(kernels, runs, strict=True))
    totals = {
        "flops": [(k.flops or 0) * n for k, n in pairs],
        "nbytes": [((k.bytes_read or 0) + (k.bytes_written or 0)) * n for k, n in pairs],
    }
    for figure, amounts in (totals | ({"seconds": times.kernels} if times else {})).items():
        shared = Times(tuple(amounts), 0).by_origin(kernels, work)
        for at, amount in shared.items():
            root.add(chains[at], figure, amount)
        unplaced = (each for k, each in zip(kernels, amounts, strict=True) if not k.origins)
        root.add(outside, figure, sum(unplaced))
    for path, nbytes in (memory or {}).items():
        root.add(by_path.get(path, outside), "memory", nbytes)
    rest = root.children.pop("")
    if any(rest.figures.values()):
        root.children[""] = rest  # last
    rows = list(_rows([("", root)], times is not None, memory is not None))
    if times and times.unattributed > _LEAST_SECONDS:
        held = None if memory is None else 0
        rows.append(ModuleRow("between kernels", "", (), 1, 0, 0, 0, held, times.unattributed))
    return Modules(rows)


def _rows(
    parents: list[tuple[str, _Tally]], has_time: bool, has_memory: bool
) -> Iterator[ModuleRow]:
    """Yield the children of these like modules, with those that repeat folded together."""
    alike: dict[tuple[str, str], list[tuple[str, str, _Tally]]] = collections.defaultdict(list)
    for outer, parent in parents:
        for path, child in parent.children.items():
            # A module that its caller doesn't own, such as a shared one, goes by its last part.
            is_owned = path.startswith(outer) or "." not in path
            name = path.removeprefix(outer).removeprefix(".") if is_owned else path.split(".")[-1]
            name = name or path
            alike[_NUMBER.sub("", name), child.kind].append((name, path, child))
    runs = []
    for members in alike.values():
        names = dict.fromkeys(name for name, _, _ in members)
        is_run = len(names) >= _LEAST_LEAVES or all(child.children for _, _, child in members)
        runs += [members] if is_run else [[m for m in members if m[0] == n] for n in names]
    places = {path: at for _, parent in parents for at, path in enumerate(parent.children)}
    for run in sorted(runs, key=lambda run: places[run[0][1]]):
        yield _row(run, has_time, has_memory)


def _row(run: list[tuple[str, str, _Tally]], has_time: bool, has_memory: bool) -> ModuleRow:
    names = list(dict.fromkeys(name for name, _, _ in run))
    total = {name: sum(tally.figures[name] for _, _, tally in run) for name in _FIGURES}
    return ModuleRow(
        common_path(names) or "outside any module",
        run[0][2].kind,
        tuple(path for _, path, _ in run if path),
        len(names),
        round(total["launches"]),
        round(total["flops"]),
        round(total["nbytes"]),
        round(total["memory"]) if has_memory else None,
        total["seconds"] if has_time else None,
        tuple(_rows([(path, tally) for _, path, tally in run], has_time, has_memory)),
    )


def owner(name: str, paths: Mapping[tuple[str, ...], str]) -> str:
    """Return the module that a variable such as `params["Block_0"]["kernel"]` belongs to."""
    words = tuple(re.findall(r"\w+", name))
    spans = ((a, a + n) for n in range(len(words), 0, -1) for a in range(len(words) - n + 1))
    return next((paths[words[a:b]] for a, b in spans if words[a:b] in paths), "")


def by_words(paths: Iterable[str]) -> dict[tuple[str, ...], str]:
    """Index modules for `owner`. The model may be called by another name than its weights are."""
    whole = {tuple(re.findall(r"\w+", path)): path for path in paths}
    inner = collections.Counter(words[1:] for words in whole)
    return {w[1:]: path for w, path in whole.items() if w[1:] and inner[w[1:]] == 1} | whole
