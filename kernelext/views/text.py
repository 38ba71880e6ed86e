"""A trace as plain text, for a terminal and for `--text`."""

from collections.abc import Iterator

from kernelext.model import Finding, Kernel, Trace
from kernelext.model.source import CELL, cell_lines
from kernelext.model.stage import Listing
from kernelext.views.opening import opening_tab
from kernelext.views.receipts import count, finding_text

MOST_LINES = 400  # of generated code: a terminal's scrollback must keep the source above it


def trace_text(trace: Trace) -> str:
    tab = opening_tab(trace)
    code = _kernels(trace) if tab == "kernels" else _stage(trace, tab)
    others = [name for name in trace.stages if name != tab]
    hints = [f"Other stages: {', '.join(others)}."] if others else []
    hints.append(f"With -o t: print(t.stages[{(others or [tab])[-1]!r}].text), or t.kernels.")
    title = f"{trace.framework} for {trace.target}"
    return "\n".join([title, *_sources(trace), *code, "", " ".join(hints)])


def kernel_summary(kernel: Kernel) -> str:
    parts = [kernel.name, kernel.language]
    if kernel.lines:
        parts.append(f"line{'s' * (len(kernel.lines) > 1)} {', '.join(map(str, kernel.lines))}")
    if kernel.calls > 1:
        parts.append(f"{kernel.calls} calls")
    if kernel.backward:
        parts.append("backward")
    return " · ".join(parts)


def unplaced_findings(trace: Trace) -> list[Finding]:
    """Those with no line of the cell to sit at."""
    numbers = dict(trace.sources[CELL].lines)
    return [finding for finding in trace.findings if finding.line not in numbers]


def _sources(trace: Trace) -> Iterator[str]:
    yield from map(finding_text, unplaced_findings(trace))
    for index, source in enumerate(trace.sources):
        yield ""
        if source.label:
            yield source.label
        for number, text in source.lines:
            yield f"{number:4} | {text}".rstrip()
            if index == CELL:
                yield from (
                    f"     ! {f.kind}: {f.message}" for f in trace.findings if f.line == number
                )


def _stage(trace: Trace, name: str) -> Iterator[str]:
    yield f"\n{name} (left: the cell's line)"
    yield from _listing(trace.stages.computed[name], MOST_LINES)


def _kernels(trace: Trace) -> Iterator[str]:
    yield f"\n{count(len(trace.kernels), 'kernel')} (left: the cell's line)"
    room = MOST_LINES
    for index, kernel in enumerate(trace.kernels):
        if room <= 0:
            yield f"\n… {count(len(trace.kernels) - index, 'more kernel')}"
            return
        yield f"\n[{index}] {kernel_summary(kernel)}"
        yield from _listing(kernel, room)
        room -= kernel.text.count("\n") + 3


def _listing(listing: Listing, room: int) -> Iterator[str]:
    lines = listing.text.rstrip("\n").split("\n")
    gutters = [
        ",".join(map(str, cell_lines(listing.links.get(number, ()))))
        for number in range(1, min(len(lines), room) + 1)
    ]
    width = max(4, *map(len, gutters))
    for gutter, text in zip(gutters, lines, strict=False):
        yield f"{gutter:>{width}} | {text}".rstrip()
    if len(lines) > room:
        yield f"… {count(len(lines) - room, 'more line')}"
