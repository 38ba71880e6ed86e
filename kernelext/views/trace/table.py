"""This module makes the table of kernels that the text and the static view lead with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelext.model import Kernel, Trace
from kernelext.support.wording import count, duration, quantity, rough_time
from kernelext.views.trace import names
from kernelext.views.trace.opening import opening_tab, shown_targets

MOST_ROWS = 30
FEW = 6  # A cell with no more kernels than this shows their code too.
WORDS = ("#", "kernel", "module", "source")  # the other columns hold figures


class Figure(NamedTuple):
    """A Figure is a column that adds up. An amount is None if it isn't known."""

    heading: str
    amounts: Sequence[float | None]
    in_words: Callable[[float], str]
    floors: frozenset[int] = frozenset()  # the kernels whose amounts are only lower bounds

    def of(self, indices: Sequence[int]) -> str:
        known = [amount for at in indices if (amount := self.amounts[at]) is not None]
        if not known:
            return "?"
        is_floor = len(known) < len(indices) or not self.floors.isdisjoint(indices)
        return "≥" * is_floor + self.in_words(sum(known))


def kernel_tables(trace: Trace) -> list[tuple[str, list[list[str]]]]:
    """Return the table of each target on show that opens on its kernels."""
    shown = shown_targets(trace)
    opening = (each for each in shown if opening_tab(each) == "kernels")
    return [_table(each, f" for {each.target}" * (len(shown) > 1)) for each in opening]


def _table(trace: Trace, whose: str) -> tuple[str, list[list[str]]]:
    """Return a title, and the rows from the headings to the totals."""
    kernels, time = trace.kernels, _time(trace)
    figures = [*filter(None, [time]), *_counts(trace)]
    order = list(range(len(kernels)))
    if time:
        order.sort(key=lambda at: -(time.amounts[at] or 0))
    modules = names.modules(kernels)
    rows = [
        ([str(at), _tagged(kernels[at]), modules[at], names.source(kernels[at])], [at])
        for at in order[:MOST_ROWS]
    ]
    if rest := order[MOST_ROWS:]:
        rows.append((["", count(len(rest), "more kernel"), "", ""], rest))
    if len(kernels) > 1:
        rows.append((["", "total", "", ""], order))
    table = [[*WORDS, *(figure.heading for figure in figures)]]
    table += [[*words, *(figure.of(indices) for figure in figures)] for words, indices in rows]
    columns = [column for column in zip(*table, strict=True) if set(column[1:]) - {"", "?"}]
    title = count(len(kernels), "kernel") + whose
    if len(kernels) > 1:
        title += ", the slowest first" if time else ", in launch order"
    if any(kernel.calls > 1 or kernel.runs != 1 for kernel in kernels):
        title += ". A row counts all of its kernel's launches"
    return f"{title}.{_rest(trace)}", [list(row) for row in zip(*columns, strict=True)]


def _tagged(kernel: Kernel) -> str:
    kind = "eager" if kernel.eager else "library" * (kernel.language == "library")
    tags = ", ".join(filter(None, [kind, "backward" * kernel.backward, kernel.phase]))
    return names.what(kernel) + f" ({tags})" * bool(tags)


def _time(trace: Trace) -> Figure | None:
    if trace.times:
        return Figure("measured", trace.times.kernels, duration)
    estimate = trace.ready_estimate()
    if not (estimate and any(estimate.kernels)):
        return None
    own = enumerate(estimate.running or estimate.kernels)
    seconds = [estimate.at_least(at) or each for at, each in own]
    return Figure("estimated", seconds, rough_time, frozenset(estimate.unmodelled))


def _rest(trace: Trace) -> str:
    """Return a sentence on the time that the total leaves out."""
    if trace.times:
        rest = trace.times.unattributed
        return f" Another {duration(rest)} was in no kernel." * (rest > trace.times.total / 100)
    estimate = trace.ready_estimate()
    if estimate and estimate.seconds and estimate.waiting > estimate.seconds / 100:
        return f" The device also waits about {rough_time(estimate.waiting)} for the host."
    return ""


def _counts(trace: Trace) -> list[Figure]:
    kernels = trace.kernels
    runs = [kernel.calls * (1 if kernel.runs is None else kernel.runs) for kernel in kernels]
    looped = frozenset(at for at, kernel in enumerate(kernels) if kernel.runs is None)
    launches = list(map(trace.launches_of, kernels))

    def total(heading: str, field: str, unit: str) -> Figure:
        each = (getattr(kernel, field) for kernel in kernels)
        amounts = [amount and amount * n for amount, n in zip(each, runs, strict=True)]
        return Figure(heading, amounts, lambda amount: quantity(amount, unit).strip(), looped)

    return [
        Figure("launches", launches, "{:,}".format, looped),
        total("FLOPs", "flops", ""),
        total("reads", "bytes_read", "B"),
        total("writes", "bytes_written", "B"),
    ]
