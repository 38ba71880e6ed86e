"""This module pairs two traces' kernels by the operations that they stand for."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

from kernelext.analysis.diff.align import Partners
from kernelext.analysis.diff.operations import NOTHING, interleaved
from kernelext.analysis.diff.text import Code, codes
from kernelext.analysis.diff.written import is_written
from kernelext.model import Kernel
from kernelext.model.diff import Difference, KernelPair, OperationPair
from kernelext.model.times import Times
from kernelext.support.wording import count

_MOST_SHARING = 32  # an operation that is in more kernels than this tells none of them apart
_LEAST_ALIKE = 0.5  # the share of lines that an edited kernel has kept
_FIGURES = {
    "calls": "calls",
    "FLOPs": "flops",
    "bytes read": "bytes_read",
    "bytes written": "bytes_written",
    "launch": "launch",
}


class _Described:
    def __init__(self, kernel: Kernel, rows: dict[int, int]) -> None:
        self.kernel, self.code = kernel, Code(kernel)
        self.rows = frozenset(rows[origin.id] for origin in kernel.origins if origin.id in rows)
        self.unordered = (kernel.language, *sorted(self.code.blanked))
        self.is_written = is_written(kernel)


def compare_kernels(
    before: Sequence[Kernel],
    after: Sequence[Kernel],
    operations: Sequence[OperationPair],
    times: Sequence[Times | None] = (None, None),
) -> tuple[KernelPair, ...]:
    """Pair up the kernels. `operations` pairs the first stage's nodes, which they point to."""
    rows: tuple[dict[int, int], dict[int, int]] = ({}, {})
    for row, pair in enumerate(operations):
        for side, node in enumerate((pair.before, pair.after)):
            for each in (node, *pair.inside) if node else ():
                rows[side].update((origin.id, row) for origin in each.origins)
    old = [_Described(kernel, rows[0]) for kernel in before]
    new = [_Described(kernel, rows[1]) for kernel in after]

    def paired(a: int | None, b: int | None) -> KernelPair:
        ours, theirs = (
            each.kernels[at] if each and all(times) and at is not None else None
            for each, at in zip(times, (a, b), strict=True)
        )
        if a is None or b is None:
            kernels = None if a is None else before[a], None if b is None else after[b]
            return KernelPair(*kernels, seconds=(ours, theirs))
        untouched = all(operations[row].status == "same" for row in old[a].rows | new[b].rows)
        differences = tuple(_differences(old[a], new[b], untouched))
        return KernelPair(before[a], after[b], differences, seconds=(ours, theirs))

    return tuple(paired(a, b) for a, b in interleaved(*_partners(old, new)))


def _partners(old: list[_Described], new: list[_Described]) -> tuple[Partners, Partners]:
    """Pair the kernels that share operations, the best match first, then those with equal code."""
    holders = collections.defaultdict(list)
    for b, each in enumerate(new):
        for row in each.rows:
            holders[row].append(b)
    ranked = []
    for a, each in enumerate(old):
        sharing = (holders[row] for row in each.rows if len(holders[row]) <= _MOST_SHARING)
        for b, shared in collections.Counter(b for some in sharing for b in some).items():
            overlap = shared / (len(each.rows) + len(new[b].rows) - shared)
            other_code = each.unordered != new[b].unordered
            other_pass = each.kernel.backward != new[b].kernel.backward
            ranked.append((other_code, other_pass, -overlap, a, b))
    ours: Partners = [None] * len(old)
    theirs: Partners = [None] * len(new)
    for *_, a, b in sorted(ranked):
        if ours[a] is None and theirs[b] is None:
            ours[a], theirs[b] = b, a
    # A hand-written kernel has no operations, but its name is the user's own.
    keys: list[Callable[[_Described], Hashable]] = [
        lambda each: each.unordered,
        lambda each: each if each.rows else (each.kernel.language, each.kernel.name),
    ]
    for key in keys:
        left = collections.defaultdict(list)
        for b in reversed(range(len(new))):
            if theirs[b] is None:
                left[key(new[b])].append(b)
        for a, each in enumerate(old):
            if ours[a] is None and left[key(each)]:
                b = left[key(each)].pop()
                ours[a], theirs[b] = b, a
    for *_, a, b in sorted(_edited(old, new, ours, theirs)):
        if ours[a] is None and theirs[b] is None:
            ours[a], theirs[b] = b, a
    return ours, theirs


def _edited(
    old: list[_Described], new: list[_Described], ours: Partners, theirs: Partners
) -> Iterator[tuple[bool, float, int, int]]:
    """Rank the pairs left over in which a hand-written kernel may be an edit of the other."""
    left = ([at for at, partner in enumerate(each) if partner is None] for each in (ours, theirs))
    for a, b in itertools.product(*left):
        before, after = old[a].kernel, new[b].kernel
        if before.language != after.language or not (old[a].is_written or new[b].is_written):
            continue
        first, second = (collections.Counter(code.blanked) for code in codes(before, after))
        alike = 2 * (first & second).total() / max(first.total() + second.total(), 1)
        # Inductor numbers a hand-written kernel, so `add_3` comes back as `add_3_0`.
        names = [
            (one.name, other.name.rpartition("_")[0])
            for one, other in ((before, after), (after, before))
        ]
        is_named = any(name == stem for name, stem in names)
        if is_named or alike >= _LEAST_ALIKE:
            yield not is_named, -alike, a, b


def _differences(old: _Described, new: _Described, untouched: bool) -> Iterator[Difference]:
    is_written = old.is_written or new.is_written
    before, after = codes(old.kernel, new.kernel) if is_written else (old.code, new.code)
    # A compiler's same lines for the same operations are the same code, in whatever order.
    is_reordered = untouched and not is_written and old.unordered == new.unordered
    if old.kernel.language != new.kernel.language:
        yield Difference("language", old.kernel.language, new.kernel.language)
    elif not is_reordered and before.renamed != after.renamed:
        ours, theirs = len(before.lines), len(after.lines)
        edited = ", edited" * (ours == theirs)
        yield Difference("code", count(ours, "line"), count(theirs, "line") + edited)
    for name, figure in _FIGURES.items():
        values = getattr(old.kernel, figure), getattr(new.kernel, figure)
        # Of a hand-written kernel less is known, which is no change to it.
        if values[0] != values[1] and not (old.is_written != new.is_written and None in values):
            yield Difference(name, *map(_figure, values))


def _figure(value: object) -> str:
    return NOTHING if value is None else f"{value:,}" if isinstance(value, int) else str(value)
