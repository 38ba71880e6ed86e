"""This module describes a sharded program's collectives, as findings and as a table."""

import collections
import dataclasses
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from kernelext.analysis.estimate import any_layer
from kernelext.analysis.timing import exchanges
from kernelext.model import Finding, Value
from kernelext.model.collectives import Collective, CollectivesStage
from kernelext.model.work import Exchange
from kernelext.support.errors import Unavailable
from kernelext.support.wording import aligned, array_type, quantity, rough_time
from kernelext.targets.cards import rated
from kernelext.targets.table import Target

Piece = tuple[str, str, Value]  # an array's name, its sharding, and what one device holds of it
_BAR, _WIDTH = 6, 88  # characters


def findings(values: Sequence[Collective]) -> Iterator[Finding]:
    """Yield one finding for each kind on a line, since a deep model has hundreds that are alike."""
    alike = collections.defaultdict(list)
    for value in values:
        alike[value.line, value.kind, _group(value)].append(value)
    for (_, kind, among), group in alike.items():
        what = f"{len(group)} {kind}s, totalling" if len(group) > 1 else f"one {kind} of"
        total = _bytes(sum(value.nbytes for value in group))
        names = (name for value in group for name in value.cause.split(", ") if name)
        causes = " and ".join(dict.fromkeys(names))
        loops = {_repeats(value) for value in group}
        parts = [f"{what} {total} per device", f"in {among}", causes and f"for {causes}"]
        parts.append(loops.pop() if len(loops) == 1 else "some in loops")
        message = f"The devices exchange data here: {', '.join(filter(None, parts))}."
        yield _at_the_largest(group, message)


def _at_the_largest(group: Sequence[Collective], message: str) -> Finding:
    """Name the line of the model that exchanges the most. The table has the others."""
    sizes: collections.Counter[Finding] = collections.Counter()
    for value in group:
        sizes[Finding.about("collective", value.origins, message)] += value.nbytes
    [(largest, _)] = sizes.most_common(1)
    several = f"{message} They come from {len(sizes)} lines, of which this one exchanges the most."
    worded = largest.message.replace(message, several if len(sizes) > 1 else message)
    return dataclasses.replace(largest, message=worded)


def table(
    values: Sequence[Collective], mesh: str, pieces: Mapping[str, Sequence[Piece]], target: Target
) -> CollectivesStage:
    """Make the `collectives` stage. `pieces` has the sharded arrays, under their titles."""
    values, assumed = _timed(values, target)
    total = sum(value.nbytes * (1 if value.runs is None else value.runs) for value in values)
    bound = "at least " * any(value.runs is None for value in values)
    count = f"{len(values)} collective{'s' * (len(values) != 1)}, {bound}{_bytes(total)} per device"
    lines = [f"# Mesh: {mesh}", "", f"# {count if values else 'No collectives'}"]
    alike = collections.defaultdict(list)  # as in each of a model's layers
    for value in values:
        sites = frozenset(origin.site for origin in value.origins)
        alike[value.kind, _group(value), value.nbytes, sites, _purpose(value)].append(value)
    groups = list(alike.values())
    origins = (tuple(dict.fromkeys(o for v in group for o in v.origins)) for group in groups)
    links = {len(lines) + at: each for at, each in enumerate(origins, 1) if each}
    lines += _rows(groups)
    lines += [""] * bool(assumed) + [f"# {line}" for line in textwrap.wrap(assumed, _WIDTH)]
    for title, arrays in pieces.items():
        rows = [(name, placed, array_type(v.dtype, v.shape)) for name, placed, v in arrays]
        lines += ["", f"# {title}, and one device's piece of each", *aligned(rows)] * bool(rows)
    return CollectivesStage("collectives", "table", "\n".join(lines), links, values=tuple(values))


def _timed(values: Sequence[Collective], target: Target) -> tuple[Sequence[Collective], str]:
    """Give each collective its estimated time, and say what that assumes."""
    try:
        card = rated(target.card) if target.card else None
    except Unavailable as reason:
        return values, f"No times are estimated. {reason}"
    if not (card and card.link_gigabytes_per_second and values):
        return values, ""
    sent = [Exchange(v.kind, v.nbytes, v.group_size, v.per_machine) for v in values]
    timed = [
        dataclasses.replace(value, estimated_seconds=exchanges.seconds(exchange, card))
        for value, exchange in zip(values, sent, strict=True)
    ]
    alone = "The times are estimates, for one collective with nothing beside it."
    return timed, f"{alone} {exchanges.assumed(sent, card)}"


def _rows(groups: Sequence[Sequence[Collective]]) -> list[str]:
    """Give each group of like collectives a line. A column that tells nothing is left out."""
    firsts = [group[0] for group in groups]
    largest = max([1, *(value.nbytes for value in firsts)])
    sizes = [quantity(value.nbytes, "B") for value in firsts]
    counts = [f"{len(group)} \u00d7" * bool(group[1:]) for group in groups]
    has_lines = len({value.line for value in firsts}) > 1
    columns = [
        *([each.rjust(max(map(len, column))) for each in column] for column in (counts, sizes)),
        ["█" * math.ceil(_BAR * value.nbytes / largest) for value in firsts],
        [value.kind for value in firsts],
        list(map(_group, firsts)),
        [f"~{rough_time(v.estimated_seconds)}" if v.estimated_seconds else "" for v in firsts],
        [f"line {value.line}" if value.line and has_lines else "" for value in firsts],
        list(map(_module, groups)),
        list(map(_purpose, firsts)),
    ]
    return aligned(list(zip(*filter(any, columns), strict=True)))


def _purpose(value: Collective) -> str:
    return ", ".join(filter(None, [value.cause, "backward" * value.backward, _repeats(value)]))


def _module(group: Sequence[Collective]) -> str:
    """Name a module from the list of layers that it is in, or else by its last part."""
    path = next(iter(group[0].modules), "")
    inside = re.search(r"\w+\[\d+\][^\[]*$|[^.]*$", path)
    return (any_layer if group[1:] else str)(inside[0] if inside else path)


def _bytes(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes < 10**6 else quantity(nbytes, "B")


def _group(value: Collective) -> str:
    return f"groups of {value.group_size}" + f" ({value.group})" * bool(value.group)


def _repeats(value: Collective) -> str:
    if value.runs is None:
        return "in a loop of unknown length"
    return f"{value.runs:,} times in a loop" * (value.runs != 1)
