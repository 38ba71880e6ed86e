"""This module phrases a `Bench`'s verdict and tables, and shows it as plain text."""

from typing import NamedTuple

from kernelext.model.bench import Bench, BenchRow, Profile
from kernelext.model.estimate import time_words
from kernelext.model.source import CELL
from kernelext.support.wording import aligned, clip, count, duration, quantity
from kernelext.views.findings import finding_text
from kernelext.views.trace import names

MOST_KERNELS, MOST_LINES = 8, 12
KERNEL_HEAD = ("kernel", "from", "time", "share", "bound by", "reached")
_ROUGHEST = 0.25  # a ratio that is less sure than this isn't given


class Share(NamedTuple):
    """A Share is a row of a table of kernels or of lines."""

    name: str
    place: str
    seconds: float
    bound: str = ""
    reached: str = ""
    full_name: str = ""  # a kernel's own


def percent(part: float, whole: float) -> str:
    return "<1%" if 0 < part < 0.005 * whole else f"{part / whole:.0%}"


def verdict(bench: Bench) -> str:
    """Say which of eager and compiled is faster on each device, at a sweep's last value."""
    if any(finding.kind == "no_outputs" for finding in bench.findings):
        return "No comparison: compiling drops work that no output needs"
    last = {(row.device, row.mode): row for row in bench.rows}
    sentences = []
    for device in dict.fromkeys(row.device for row in bench.rows):
        eager, compiled = last.get((device, "eager")), last.get((device, "compiled"))
        if not (eager and compiled and eager.value == compiled.value):
            modes = " and ".join(row.mode for row in (eager, compiled) if row)
            sentences.append(f"{modes.capitalize()} on {device}")
            continue
        where = f"on {device}" + f" at {bench.swept}={eager.value!r}" * bool(bench.swept)
        sentences.append(_compared(eager, compiled, where, bench.profiles))
    return ". ".join(sentences)


def _compared(
    eager: BenchRow, compiled: BenchRow, where: str, profiles: tuple[Profile, ...]
) -> str:
    fast, slow = rows = sorted((eager, compiled), key=lambda row: row.median)
    # This is about two standard errors of each median. Runs aren't independent, hence the cap.
    errors = [2 * row.spread / min(row.runs, 25) ** 0.5 for row in rows]
    is_disturbed = any(profile.contradicts(compiled) for profile in profiles)
    if is_disturbed or slow.median - fast.median <= max(sum(errors), 0.05 * fast.median):
        why = "noisy" if is_disturbed or fast.is_noisy or slow.is_noisy else "close"
        return f"Compiled and eager are too {why} to tell apart {where}"
    winner, times = fast.mode.capitalize(), slow.median / fast.median
    if errors[0] / fast.median + errors[1] / slow.median > _ROUGHEST:
        return f"{winner} is faster {where}, but the runs are too noisy to say by how much"
    return f"{winner} is {times:.{1 if times < 10 else 0}f}\u00d7 as fast as {slow.mode} {where}"


def setting(bench: Bench) -> str:
    threads = next((row.threads for row in bench.rows if row.threads), None)
    compiler = "jax.jit" if bench.framework == "jax" else "torch.compile"
    parts = [bench.host and f"on {bench.host}", compiler, threads and count(threads, "thread")]
    return ", ".join(part for part in parts if part)


def columns(bench: Bench) -> dict[str, list[str]]:
    """Return the cells of the main table by column, leaving out any column that is empty."""

    def cells(row: BenchRow) -> dict[str, str]:
        return {
            **({f"{bench.swept} =": repr(row.value)} if bench.swept else {}),
            "device": row.device,
            "mode": row.mode,
            "median": duration(row.median),
            "spread": percent(row.spread, row.median) + " (noisy)" * row.is_noisy
            if row.runs > 1
            else "",
            "estimate": time_words(row.estimate, with_bound=False) if row.estimate else "",
            "runs": f"{row.runs:,}",
            "compile": duration(row.compile_seconds) if row.compile_seconds else "",
            "dispatch": "" if row.dispatch is None else duration(row.dispatch),
            "execution": "" if row.execution is None else duration(row.execution),
            "peak memory": "" if row.peak_bytes is None else quantity(row.peak_bytes, "B"),
        }

    rows = [cells(row) for row in bench.rows]
    return {name: column for name in rows[0] if any(column := [row[name] for row in rows])}


def profile_title(bench: Bench, profile: Profile) -> str:
    value = [row.value for row in bench.rows if row.device == profile.device][-1]
    swept = f" at {bench.swept}={value!r}" * bool(bench.swept)
    total = duration(profile.total)
    return f"A compiled run on {profile.device}{swept}, under the profiler: {total}"


def kernel_shares(profile: Profile) -> list[Share]:
    shares = []
    slowest = profile.kernels[:MOST_KERNELS]
    for timed, module in zip(slowest, names.modules([t.kernel for t in slowest]), strict=True):
        kernel, bound = timed.kernel, profile.bound(timed) or ""
        name = names.what(kernel) + f" in {module}" * bool(module)
        name += f" \u00d7{timed.launches:,}" * (timed.launches > 1)
        place = ", ".join(filter(None, [names.source(kernel), "backward" * kernel.backward]))
        reached = {
            "memory": quantity(timed.bytes_per_second, "B/s"),
            "arithmetic": quantity(timed.flops_per_second, "FLOP/s"),
        }.get(bound, "")
        shares.append(Share(name, place, timed.seconds, bound, reached, kernel.name))
    if rest := profile.kernels[MOST_KERNELS:]:
        shares.append(Share(count(len(rest), "other"), "", sum(each.seconds for each in rest)))
    return [*shares, Share("not attributed", "", profile.unattributed)]


def line_shares(profile: Profile) -> list[Share]:
    """Return the slowest lines, in the cell's order. A line's `place` is its number."""
    lines, texts = profile.lines, dict(profile.trace.sources[CELL].lines)
    unplaced = lines.pop(None, 0.0)
    slowest = sorted(lines, key=lambda line: -lines[line])[:MOST_LINES]
    shares = [Share(texts[n], str(n), lines[n]) for n in lines if n and n in slowest]
    if rest := [seconds for line, seconds in lines.items() if line not in slowest]:
        shares.append(Share(count(len(rest), "other line"), "", sum(rest)))
    return shares + [Share("kernels of no line", "", unplaced)] * bool(unplaced)


def bench_text(bench: Bench) -> str:
    table = [[name, *cells] for name, cells in columns(bench).items()]
    lines = [f"{verdict(bench)} ({setting(bench)})", *aligned(list(zip(*table, strict=True)))]
    for profile in bench.profiles:
        total = profile.total
        kernels = [
            (s.name, s.place, duration(s.seconds), percent(s.seconds, total), s.bound, s.reached)
            for s in kernel_shares(profile)
        ]
        by_line = [
            (s.place, duration(s.seconds), percent(s.seconds, total), clip(s.name, 70))
            for s in line_shares(profile)
        ]
        lines += ["", profile_title(bench, profile), *aligned([KERNEL_HEAD, *kernels])]
        if peaks := profile.peaks:
            flops, moved = quantity(peaks.flops, "FLOP/s"), quantity(peaks.bytes, "B/s")
            lines.append(f"Measured peaks: {flops} in {peaks.dtype}, and {moved}.")
        lines += ["", *aligned([("line", "time", "share", ""), *by_line])] * bool(by_line)
    return "\n".join([*lines, *map(finding_text, bench.findings)])
