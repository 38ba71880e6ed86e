"""This module describes a sharded program's collectives, as findings and as a table."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from kernelext.model import Finding, Node
from kernelext.model.collectives import Collective, CollectivesStage
from kernelext.support.wording import aligned, array_type

_BAR = 12  # characters


def findings(values: Sequence[Collective]) -> Iterator[Finding]:
    """Yield one finding for each kind on a line, since a deep model has hundreds that are alike."""
    alike = collections.defaultdict(list)
    for value in values:
        alike[value.line, value.kind, value.group_size].append(value)
    for (_, kind, size), group in alike.items():
        what = f"{len(group)} {kind}s, totalling" if len(group) > 1 else f"one {kind} of"
        total = f"{sum(v.nbytes for v in group):,} bytes"
        names = (name for value in group for name in value.cause.split(", ") if name)
        causes = " and ".join(dict.fromkeys(names))
        loops = {_repeats(value) for value in group}
        parts = [f"{what} {total} per device", f"in groups of {size}", causes and f"for {causes}"]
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


def table(values: Sequence[Collective], mesh: str, terminals: Sequence[Node]) -> CollectivesStage:
    """Make the `collectives` stage. Each of `terminals` has the shape of one device's piece."""
    total = sum(value.nbytes * (1 if value.runs is None else value.runs) for value in values)
    bound = "at least " * any(value.runs is None for value in values)
    count = f"{len(values)} collective{'s' * (len(values) != 1)}, {bound}{total:,} bytes per device"
    lines = [f"# Mesh: {mesh}", "", f"# {count if values else 'No collectives'}"]
    largest = max([1, *(value.nbytes for value in values)])
    rows = [
        (
            f"{f'{value.nbytes:,}':>{len(f'{largest:,}')}} B",
            ("█" * round(_BAR * value.nbytes / largest)).ljust(_BAR),
            value.kind,
            f"groups of {value.group_size}",
            f"line {value.line}" if value.line else "",
            ", ".join(filter(None, [value.cause, _repeats(value)])),
        )
        for value in values
    ]
    links = {len(lines) + at: v.origins for at, v in enumerate(values, 1) if v.origins}
    lines += aligned(rows)
    for op, title in (("input", "Inputs"), ("output", "Outputs, as compiled")):
        nodes = [node for node in terminals if node.op == op and node.outputs]
        pieces = [(n.name, n.sharding or "", array_type(n.dtypes[0], n.shapes[0])) for n in nodes]
        lines += ["", f"# {title}, and one device's piece of each", *aligned(pieces)] * bool(nodes)
    return CollectivesStage("collectives", "table", "\n".join(lines), links, values=tuple(values))


def _repeats(value: Collective) -> str:
    if value.runs is None:
        return "in a loop of unknown length"
    return f"{value.runs:,} times in a loop" * (value.runs != 1)
