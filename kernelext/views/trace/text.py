"""This module shows a `Trace` as plain text, for a terminal and for `--text`."""

from collections.abc import Iterator

from kernelext.model import Kernel, Trace
from kernelext.model.source import CELL, cell_lines
from kernelext.model.stage import Listing
from kernelext.support.wording import count
from kernelext.views.boilerplate import SHORT, folds
from kernelext.views.findings import finding_text
from kernelext.views.trace import answers
from kernelext.views.trace.opening import (
    findings_by_line,
    first_graph,
    opening_tab,
    own_sources,
    shown_targets,
)
from kernelext.views.trace.table import FEW, WORDS, kernel_tables

MOST_LINES = 400  # of generated code: a terminal's scrollback must keep the source above it
ON_REQUEST = "For a kernel's code, add -o t and print(t.kernels[n].text), where n is its #."


def trace_text(trace: Trace) -> str:
    shown = shown_targets(trace)
    if lines := answers.as_lines(answers.answers(trace)):
        lines += [" ".join(answers.caveats(trace)), ""]
    for title, rows in kernel_tables(trace):
        lines += [title, *_aligned(rows), ""]
    lines += [heading(trace), *(target_summary(each) for each in shown if not each.attached)]
    lines += _sources(trace)
    tabs = [opening_tab(each) for each in shown]
    graph = first_graph(trace).name
    room = MOST_LINES // len(shown)
    for each, tab in zip(shown, tabs, strict=True):
        whose = f" for {each.target}" * (len(shown) > 1)
        if tab == "kernels":
            lines += _kernels(each, whose, room) if len(each.kernels) <= FEW else ()
        elif tab != graph or each.own_first_stage:
            lines += _stage(each, tab, whose, room)
    sharing = [each for each in shown if not each.own_first_stage]
    if any(opening_tab(each) == graph for each in sharing):
        whose = f" for {', '.join(each.target for each in sharing)}" * (len(sharing) < len(shown))
        lines += _stage(sharing[0], graph, whose, MOST_LINES)
    others = [name for name in trace.stages if name not in tabs]
    hints = [f"Other stages: {', '.join(others)}."] if others else []
    kernels = ", or t.kernels" * (trace.target != "lazy")
    hints.append(f"With -o t: print(t.stages[{(others or [graph])[-1]!r}].text){kernels}.")
    if any(opening_tab(each) == "kernels" and len(each.kernels) > FEW for each in shown):
        lines += ["", ON_REQUEST]
    if trace.ready_estimate():
        hints.append("See also t.estimate, t.boundaries and t.passes.")
    hints += [f"For {each.target}: t.on({each.target!r})." for each in trace.beside[:1]]
    return "\n".join([*lines, "", " ".join(hints)])


def heading(trace: Trace) -> str:
    targets = ", ".join(each.target for each in shown_targets(trace))
    return f"{trace.framework} for {targets}" + f", on {trace.host}" * bool(trace.host)


def target_summary(trace: Trace) -> str:
    notes = [trace.target_title] * (trace.target_title.lower() != trace.target)
    notes += ["generated without this device"] * (not trace.attached)
    return f"{trace.target}: {', '.join(notes)}" if notes else trace.target


def kernel_summary(kernel: Kernel) -> str:
    parts = [kernel.name, "eager" if kernel.eager else kernel.language]
    if kernel.lines:
        parts.append(f"line{'s' * (len(kernel.lines) > 1)} {', '.join(map(str, kernel.lines))}")
    if kernel.launch:
        parts.append(str(kernel.launch))
    if kernel.calls > 1:
        parts.append(f"{kernel.calls} calls")
    if kernel.runs != 1:
        unusual = {None: "in a loop", 0: "not counted among the launches"}
        parts.append(unusual.get(kernel.runs) or f"runs {kernel.runs:,} times")
    if kernel.choices:
        parts.append(f"the first of {len(kernel.choices)} candidates")
    elif kernel.launch and kernel.launch.candidates > 1:
        parts.append(f"the first of {kernel.launch.candidates} configs")
    parts += filter(None, ["backward" * kernel.backward, kernel.phase])
    return " · ".join([*parts, *kernel.notes])


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if name in WORDS[1:] else str.rjust for name in rows[0]] if rows else []
    for row in rows:
        yield "  ".join(pad(cell, n) for pad, cell, n in zip(pads, row, widths, strict=True))


def _sources(trace: Trace) -> Iterator[str]:
    findings, boundaries = findings_by_line(trace), answers.dearest_boundaries(trace)
    yield from map(finding_text, findings[None])
    for index, source in own_sources(trace):
        yield ""
        if source.label:
            yield source.label
        for number, text in source.lines:
            yield f"{number:4} | {text}".rstrip()
            if index == CELL:
                yield from (f"     ! {f.kind}: {f.message}" for f in findings[number])
                yield from [f"     > {boundaries[number]}"] if number in boundaries else ()


def _stage(trace: Trace, name: str, whose: str, room: int) -> Iterator[str]:
    yield f"\n{name}{whose} (left: the cell's line)"
    yield from _listing(trace.stages.computed[name], room)


def _kernels(trace: Trace, whose: str, room: int) -> Iterator[str]:
    if trace.kernels:
        yield f"\nkernels{whose} (left: the cell's line)"
    for index, kernel in enumerate(trace.kernels):
        if room <= 0:
            yield f"\n… {count(len(trace.kernels) - index, 'more kernel')}"
            return
        yield f"\n[{index}] {kernel_summary(kernel)}"
        yield from (rows := list(_listing(kernel, room)))
        yield from (f"  or | {choice}" for choice in kernel.choices[1:])
        room -= len(rows) + len(kernel.choices[1:]) + 2


def excerpt(listing: Listing, room: int) -> tuple[list[tuple[int, str]], int]:
    """Return numbered lines, and how many didn't fit. Folded boilerplate is a line numbered 0."""
    lines = listing.text.rstrip().split("\n")
    runs = folds(listing) if isinstance(listing, Kernel) else []
    folded = {first: last - first + 1 for first, last in runs if last - first >= SHORT}
    shown: list[tuple[int, str]] = []
    covered = 0
    while covered < len(lines) and len(shown) < room:
        hidden = folded.get(covered + 1)
        shown.append((0, f"⋯ {count(hidden, 'line')}") if hidden else (covered + 1, lines[covered]))
        covered += hidden or 1
    return shown, len(lines) - covered


def _listing(listing: Listing, room: int) -> Iterator[str]:
    rows, more = excerpt(listing, room)
    gutters = [",".join(map(str, cell_lines(listing.links.get(n, ())))) for n, _ in rows]
    width = max([4, *map(len, gutters)])
    for gutter, (_, text) in zip(gutters, rows, strict=True):
        yield f"{gutter:>{width}} | {text}".rstrip()
    if more:
        yield f"… {count(more, 'more line')}"
