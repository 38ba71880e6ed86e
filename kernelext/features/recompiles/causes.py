"""This module gathers a cell's compilations into one finding for each cause."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from kernelext.backends.compile_log import Compiled, Log, Remark
from kernelext.cell.program import Program
from kernelext.cell.sources import Sources
from kernelext.features.recompiles import advice
from kernelext.model.recompiles import Cause, Change, Compilation, Recompiles

_AGAIN_AND_AGAIN = 3  # this many compilations of a JAX operation at one place are a finding
_MOST_NAMED = 3
_CONTROL_FLOW = {"scan", "while", "cond"}


def report(program: Program, log: Log, seconds: float, stopped_by: str | None) -> Recompiles:
    sources = Sources(program)
    compiled = tuple(_public(entry, sources) for entry in log.compiled)
    causes = [*_recompiles(log.compiled, sources), *_operations(log.compiled, sources)]
    causes += _remarks(log.remarks, sources)
    causes.sort(key=lambda cause: cause.line or 0)
    return Recompiles(sources.shown(), compiled, tuple(causes), seconds, stopped_by)


def _public(entry: Compiled, sources: Sources) -> Compilation:
    line = sources.cell_line(entry.frames)
    fields = entry.arguments, entry.changes, entry.internal, entry.seconds
    return Compilation(entry.framework, entry.function, line, *fields)


def _recompiles(compiled: list[Compiled], sources: Sources) -> Iterator[Cause]:
    groups: dict[Hashable, list[Compiled]] = defaultdict(list)
    for entry in compiled:
        if entry.changes:
            lead = entry.follows or entry
            # Group by whole argument, so that a pytree's leaves or a tensor's axes are one cause.
            what = frozenset((c.what, _argument(c)) for c in lead.changes)
            groups[lead.identity, lead.function, what].append(entry)
    for group in groups.values():
        first = group[0]
        calls = [entry for entry in group if entry.follows is None]
        times = "again" if len(calls) == 1 else f"again {len(calls):,} times"
        summary = (
            f"`{first.function}` compiled {times}{sources.describe(first.frames)}: "
            f"{_changes(change for entry in calls for change in entry.changes)}."
        )
        kinds = dict.fromkeys(map(_remedy, first.changes))
        fix = " ".join(filter(None, map(advice.FIXES[first.framework].get, kinds)))
        details = "\n".join(dict.fromkeys(entry.details for entry in group if entry.details))
        yield _cause(summary, fix, details, group, sources)


def _remedy(change: Change) -> str:
    if change.what != "value":
        return change.what
    if change.after in ("True", "False"):
        return "flag"
    return "number" if re.match(r"-?\d", change.after) else "value"


def _argument(change: Change) -> str:
    if change.what == "guard":
        return re.sub(r"\d+", "", change.name)
    return change.name if change.what == "value" else re.split(r"[.\[]", change.name)[0]


def _changes(changes: Iterable[Change]) -> str:
    series: dict[tuple[str, str], list[Change]] = defaultdict(list)
    for change in changes:
        series[change.what, change.name].append(change)
    parts = []
    for (what, name), steps in list(series.items())[:_MOST_NAMED]:
        phrase = advice.PHRASES.get(what, f"`{{}}` changed {what}").format(name)
        if what in ("shape", "stride") and re.search(r"\.(shape\[|stride\(|ndim$)", name):
            phrase = f"`{name}` changed"
        values = _series([steps[0].before, *(step.after for step in steps)])
        parts.append(f"{phrase}, {values}" if values else phrase)
    more = len(series) - _MOST_NAMED
    return "; ".join(parts) + f"; and {more:,} more" * (more > 0)


def _series(values: list[str]) -> str:
    shown = [f"`{value}`" for value in values if value]
    shown = [value for at, value in enumerate(shown) if shown[at - 1 : at] != [value]]
    if len(shown) == 1:
        return f"now {shown[0]}"
    return " → ".join(shown if len(shown) <= 4 else [*shown[:3], "…", shown[-1]])


def _operations(compiled: list[Compiled], sources: Sources) -> Iterator[Cause]:
    sites: dict[Hashable, list[Compiled]] = defaultdict(list)
    for entry in compiled:
        if entry.internal:
            sites[entry.identity].append(entry)
    lines: dict[Hashable, list[Compiled]] = defaultdict(list)
    for site in sites.values():
        if len(site) >= _AGAIN_AND_AGAIN:
            lines[site[0].frames] += site
    for group in lines.values():
        names = list(dict.fromkeys(entry.function for entry in group))
        listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])
        listed += f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        types = ([e.arguments for e in group if e.function == name] for name in names)
        varying = next((each for each in types if len(set(each)) > 1), None)
        if varying:
            why, fix = f"shapes or dtypes vary, {_series(varying)}", advice.OPERATIONS
        elif _CONTROL_FLOW & set(names):
            why, fix = "its body or its length is new each time", advice.CONTROL_FLOW
        else:
            why, fix = "a size or another static parameter varies", advice.OPERATIONS
        where = sources.describe(group[0].frames)
        summary = f"Outside `jit`, JAX compiled {listed} {len(group):,} times{where}: {why}."
        yield _cause(summary, fix, "", group, sources)


def _cause(summary: str, fix: str, details: str, group: list[Compiled], sources: Sources) -> Cause:
    compilations = tuple(_public(entry, sources) for entry in group)
    line, *others = dict.fromkeys(each.line for each in compilations)
    if also := [str(number) for number in others if number]:
        summary += f" Also at line{'s' * (len(also) > 1)} {', '.join(also)}."
    message = f"{summary} {fix}".strip()
    count = sum(entry.follows is None for entry in group)
    return Cause("recompile", line, message, summary, fix, details, count, compilations)


def _remarks(remarks: list[Remark], sources: Sources) -> Iterator[Cause]:
    """Yield one finding per place, since each caller and compilation meets the same break."""
    seen = set()
    for remark in remarks:
        key = remark.kind, sources.places(remark.frames)[-1:], remark.summary
        if key not in seen:
            seen.add(key)
            summary = f"{remark.summary.removesuffix('.')}{sources.describe(remark.frames)}."
            message = f"{summary} {remark.fix}".strip()
            line = sources.cell_line(remark.frames)
            yield Cause(remark.kind, line, message, summary, remark.fix, remark.details)
