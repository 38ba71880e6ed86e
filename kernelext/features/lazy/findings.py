"""This module reports a lazy run's fallbacks, its cuts, and whether a second step compiles."""

import collections
from collections.abc import Iterator

from kernelext.backends.torch.lazy_watch import Site, Step
from kernelext.model import Finding, Origin

_REMEDIES = {
    "Python needs a number": (
        ", as for `.item()` or an `if` on a tensor. To keep one graph, read it after the step, or "
        "choose with `torch.where`."
    ),
    "the CPU needs a tensor": (
        ", as for `print` or `.cpu()`. To keep one graph, read it after the step."
    ),
}


def of(first: Step, second: Step, third: Step | None = None) -> Iterator[Finding]:
    calls: collections.Counter[tuple[Origin, str, bool]] = collections.Counter()
    cuts = collections.Counter((c.site.at.places, c.fallback) for c in first.cuts if c.site)
    lines: dict[object, Origin] = {}
    for (name, site), count in first.fallbacks.items():
        calls[lines.setdefault(site.at.places, site.at), name, site.backward] += count
    for (at, name, backward), count in calls.items():
        how = f" {count} times" * (count > 1) + " in the backward pass" * backward
        message = f"{name} falls back to eager{how}, as the lazy device doesn't have it."
        if cuts[at.places, name]:
            message += (
                " Each of its inputs that is still pending runs as a graph of its own. Only "
                "another operator in its place avoids that."
            )
        yield Finding.about("fallback", [at], message)
    for name, site in first.stranded.items():
        message = (
            f"torch leaves the results of {name} on the CPU, where the next operator would fail "
            "on them. They were moved back; outside %%lazy, do that with `.to('lazy')`."
        )
        yield Finding.about("approximate", [site.at], message)
    yield from dict.fromkeys(
        Finding.about(
            "graph_break",
            [cut.site.at],
            f"The graph is cut here because {cut.reason}{_REMEDIES.get(cut.reason, '.')}",
        )
        for cut in first.cuts
        if cut.site and not cut.fallback
    )
    if not first.cuts:
        message = "The cell leaves the lazy device no graph to run. End it with a computed tensor."
        yield Finding("no_outputs", None, message)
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
        then = (
            "So does a third: a shape or an operation changes with each step. Keep those the same, "
            "as by padding, and the graphs are reused."
        )
    else:
        then = "A third compiles nothing, so only the first differs, as when it creates gradients."
    graphs = "a new graph" if len(new) == 1 else f"{len(new)} new graphs"
    at = (new[0].site or Site()).at
    yield Finding.about("recompile", [at], f"A second step compiles {graphs}. {then}")
