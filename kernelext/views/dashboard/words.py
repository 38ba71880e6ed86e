"""This module phrases what the dashboard says of each result and device. It computes no stage."""

from collections.abc import Sequence

from kernelext.cell.text import split_lines
from kernelext.features.dashboard.history import MOST_ENTRIES, MOST_OF_A_CELL, Entry
from kernelext.model import Check, Run, Trace
from kernelext.model.bench import Bench
from kernelext.model.diff import Diff
from kernelext.model.op import Op
from kernelext.model.recompiles import Recompiles
from kernelext.model.refs import Refs
from kernelext.model.run import Memory
from kernelext.model.shader import Shader
from kernelext.model.sparse.layout import Layout
from kernelext.support.wording import clip, count, duration, quantity
from kernelext.views import check, receipts, recompiles, shader
from kernelext.views.refs.static import heading as refs_heading
from kernelext.views.sparse.static import heading as layout_heading
from kernelext.views.trace.opening import first_graph
from kernelext.views.trace.text import heading

EMPTY = "No results yet. Run %%trace, or any other magic or its function, and it appears here."


def cells(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Group the entries by cell, with the latest cell and the latest result first."""
    found: dict[str | int, list[Entry]] = {}
    for entry in reversed(entries):
        found.setdefault(entry.cell, []).append(entry)
    return list(found.values())


def dropped(n: int) -> str:
    limit = f"The history keeps {MOST_ENTRIES}, and {MOST_OF_A_CELL} of one cell."
    return f"{count(n, 'older result')} dropped. {limit}" if n else ""


def when(entry: Entry) -> str:
    return f"In [{entry.execution}]" if entry.execution else ""


def title(entry: Entry) -> str:
    return " · ".join(filter(None, [f"#{entry.number}", when(entry), entry.magic]))


def lines(entry: Entry) -> list[tuple[int, str]]:
    numbered = [(n, text) for n, text in enumerate(split_lines(entry.code), 1) if text.strip()]
    return numbered or [(1, "# outside any cell")]


def edit(entry: Entry, runs: Sequence[Entry]) -> str:
    """Describe the first line that differs between a run of a cell and the run before it."""
    before = next((each for each in runs if each.number < entry.number), entry)
    old, new = ({text: n for n, text in lines(each)} for each in (before, entry))
    # A new name after -o is rarely the point of an edit.
    added = sorted((text for text in new if text not in old), key=lambda t: t.startswith("%%"))
    if added:
        return f"line {new[added[0]]}: {clip(added[0].strip(), 120)}"
    return next((f"removed: {clip(text.strip(), 120)}" for text in old if text not in new), "")


def facts(entry: Entry) -> str:
    match result := entry.result:
        case Recompiles():
            return recompiles.heading(result)[0]
        case Shader():
            return shader.heading(result)
        case Trace():
            parts = [heading(result), count(len(first_graph(result).nodes), "operation")]
            parts += [count(len(result.kernels), "kernel")] if result.has_kernels else []
            return " · ".join(parts)
        case Check():
            return " · ".join(filter(None, [result.host, check.verdict(result)]))
        case Bench():
            return " · ".join(filter(None, [result.host, _of_bench(result)]))
        case Layout():
            return layout_heading(result)
        case Refs():
            return refs_heading(result)
        case Run():
            return receipts.receipt(result)
        case Diff():
            kinds = {"added": result.added, "removed": result.removed, "changed": result.changed}
            changes = [f"{len(pairs):,} {kind}" for kind, pairs in kinds.items() if pairs]
            labels = f"{result.before.label} → {result.after.label}"
            changes = changes or ["the same operations"]
            if unlike := sum(pair.status != "same" for pair in result.kernels or ()):
                changes.append(count(unlike, "different kernel"))
            return " · ".join([clip(labels, 80), *changes])
        case Op():
            return f"{result.framework} {result.name}"
    return clip(entry.summary.partition("\n")[0], 160)


def findings(entry: Entry) -> str:
    result = entry.result
    # A Layout is left out, as reading its findings would validate its array.
    found = result.findings if isinstance(result, Trace | Check | Bench | Run) else ()
    return count(len(found), "finding") if found else ""


def usage(device: Memory) -> str:
    if device.used is None:
        return device.note or "memory not reported"
    whole = f"of {quantity(device.total, 'B')}" if device.total else "in arrays"
    own = f" · this kernel {quantity(device.own, 'B')}" if device.own else ""
    return f"{quantity(device.used, 'B')} {whole}{own}"


def _of_bench(bench: Bench) -> str:
    """Give the median times on each device, at a sweep's last value."""
    times: dict[str, dict[str, str]] = {}
    for row in bench.rows:
        times.setdefault(row.device, {})[row.mode] = f"{row.mode} {duration(row.median)}"
    return " · ".join(part for device, own in times.items() for part in (device, *own.values()))
