"""This module compares the code of paired kernels line by line, as source or as compiled."""

import dataclasses
from collections.abc import Sequence

from kernelext.analysis.diff.text import compare_text
from kernelext.analysis.diff.written import is_written
from kernelext.model import Stage
from kernelext.model.diff import Difference, KernelPair, Line, LinePair, Text
from kernelext.model.stage import Listing
from kernelext.support.errors import UsageError

COMPILED = ("ttir", "ttgir", "llvm", "ptx", "sass", "amdgcn")  # the stages of a Triton kernel
_RESOURCES = {"registers": "registers", "spills": "spills", "shared bytes": "shared_bytes"}

Sides = tuple[str, Listing, Listing]  # a kernel's name, and its code before and after


def edited(pairs: Sequence[KernelPair]) -> Text | None:
    """Compare the source of each hand-written kernel whose code has changed, if there is any."""
    found = [
        (pair.name, pair.before, pair.after)
        for pair in pairs
        if pair.before and pair.after and (is_written(pair.before) or is_written(pair.after))
        if any(difference.name == "code" for difference in pair.differences)
    ]
    return _joined("source", found) if found else None


def compiled(
    pairs: Sequence[KernelPair], stage: str, is_moved: bool
) -> tuple[tuple[KernelPair, ...], Text]:
    """Compare one compiled stage, and return the pairs with any change in their resources."""
    having = {
        at: (pair.before, pair.after)
        for at, pair in enumerate(pairs)
        if pair.before and pair.after and stage in pair.before.stages and stage in pair.after.stages
    }
    if not having:
        raise UsageError(
            f"These traces have no stage {stage!r}, nor a pair of kernels with one. It belongs to "
            "Triton kernels: trace both cells for a card, as with -t h100."
        )
    # Compiling takes a second for each, and the same code gives the same on the same target.
    changed = [at for at in having if is_moved or pairs[at].status == "changed"]
    found: list[Sides] = []
    updated = list(pairs)
    for at in changed:
        before, after = (kernel.stages[stage] for kernel in having[at])
        found.append((pairs[at].name, before, after))
        counts = {
            name: [getattr(each.resources, field, None) for each in (before, after)]
            for name, field in _RESOURCES.items()
        }
        more = [Difference(name, str(a), str(b)) for name, (a, b) in counts.items() if a != b]
        updated[at] = dataclasses.replace(pairs[at], differences=(*pairs[at].differences, *more))
    return tuple(updated), _joined(stage, found)


def _joined(name: str, kernels: Sequence[Sides]) -> Text:
    lines: list[LinePair] = []
    for title, before, after in kernels:
        heading = Line(0, f"{title}:")
        lines += [LinePair(heading, heading, "same")] * (len(kernels) > 1)
        lines += compare_text(before, after)
    language = kernels[0][2].language if kernels else name

    def side(listings: list[Listing]) -> Stage:
        if len(listings) == 1 and isinstance(listings[0], Stage):
            return listings[0]  # which has its resources
        return Stage(name, language, "\n".join(each.text for each in listings), {})

    return Text(side([each[1] for each in kernels]), side([each[2] for each in kernels]), lines)
