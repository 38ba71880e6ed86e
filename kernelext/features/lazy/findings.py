"""This module reports a lazy run's fallbacks, its cuts, and whether a second step compiles."""

import collections
from collections.abc import Iterator

from kernelext.backends.torch.lazy_watch import Step
from kernelext.features.lazy.listing import line_of
from kernelext.model import Finding


def of(first: Step, second: Step, third: Step | None = None) -> Iterator[Finding]:
    calls: collections.Counter[tuple[int | None, str, bool]] = collections.Counter()
    for (name, site), count in first.fallbacks.items():
        calls[line_of(site), name, site.backward] += count
    for (line, name, backward), count in calls.items():
        how = f" {count} times" * (count > 1) + " in the backward pass" * backward
        yield Finding("fallback", line, f"{name} falls back to eager{how}.")
    for name, site in first.stranded.items():
        yield Finding(
            "approximate",
            line_of(site),
            f"torch leaves the results of {name} on the CPU, where the next operator would fail "
            "on them. They were moved back.",
        )
    cuts = ((line_of(c.site), c.reason) for c in first.cuts if c.site and not c.fallback)
    for line, reason in dict.fromkeys(cuts):
        yield Finding("graph_break", line, f"The graph is cut here: {reason}.")
    if not first.cuts:
        yield Finding("no_outputs", None, "The cell leaves the lazy device no graph to run.")
    elif second.failure:
        yield Finding("incomplete", None, f"A second step fails. {second.failure}")
    else:
        yield from _reuse(first, second, third)


def _reuse(first: Step, second: Step, third: Step | None) -> Iterator[Finding]:
    new = second.new_since(first)
    if not third:
        few = {1: f"the graph, hash {first.cuts[0].hash}", 2: "both graphs"}
        which = few.get(len(first.cuts), f"all {len(first.cuts)} graphs")
        yield Finding("reuse", None, f"A second step reuses {which}.")
        return
    if third.failure:
        then = f"A third fails. {third.failure}"
    elif third.new_since(first, second):
        then = "So does a third: a shape or an operation changes with each step."
    else:
        then = "A third compiles nothing, so only the first differs, as when it creates gradients."
    graphs = "a new graph" if len(new) == 1 else f"{len(new)} new graphs"
    yield Finding("recompile", line_of(new[0].site), f"A second step compiles {graphs}. {then}")
