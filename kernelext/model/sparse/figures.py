"""This module turns a layout's figures into small bar charts, which every view draws alike."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelext.model.sparse.keys import BLOCKS
from kernelext.model.sparse.storage import Storage, bracketed
from kernelext.model.sparse.survey import Survey

_MOST_BARS = 8


class Bar(NamedTuple):
    label: str
    length: float | None  # from 0 to 1, or more if it runs off the scale
    text: str


class Chart(NamedTuple):
    title: str
    bars: list[Bar]


class Format(NamedTuple):
    """A Format sizes the array's nonzeros in another format. `fill` is their share of its slots."""

    name: str
    nbytes: int
    fill: float


def charts(survey: Survey, facts: list[Bar], options: tuple[Format, ...]) -> list[Chart]:
    storage = survey.storage
    sizes = [(buffer.name, buffer.nbytes) for buffer in storage.buffers]
    total = sum(n for _, n in sizes)
    if storage.format != "dense":
        sizes += [("in all", total), ("if dense", _dense_bytes(storage))]
    line = "column" if storage.by_column else "row"
    sampled = ", from a sample" * (survey.blocks.covered < survey.nonzeros)
    blocks = [
        Bar(f"{size}×{size}", fill, share(fill))  # noqa: RUF001
        for size, count in survey.blocks.counts.items()
        if count and size <= min(storage.rows, storage.columns)
        if (fill := survey.blocks.covered / count / size**2)
    ]
    every = [
        Chart("Structure", [*_structure(survey), *facts]),
        Chart("Bytes", _scaled([(name, n, size_text(n)) for name, n in sizes], total)),
        Chart(f"{line.title()}s by their entries", _histogram(survey)),
        _format_chart(options) if options else Chart(f"Fill of the blocks in use{sampled}", blocks),
        _padding(survey),
    ]
    return [chart for chart in every if chart.bars]


def formats(survey: Survey) -> tuple[Format, ...]:
    """Work out each format's size without building it. Indices take 32 bits if that is enough."""
    storage, n = survey.storage, survey.nonzeros
    value = math.prod(storage.shape[len(storage.axes) :]) * storage.data.itemsize
    rows, columns, planes = storage.rows, storage.columns, storage.planes
    index = 4 if max(rows, columns, n) < 2**31 else 8

    def compressed(name: str, lines: int, count: int, area: int = 1) -> Format:
        nbytes = (planes * (lines + 1) + count) * index + count * area * value
        return Format(name, nbytes, n / (count * area) if count else 1.0)

    counts = survey.blocks.counts
    return (
        Format("coo", n * (len(storage.axes) * index + value), 1.0),
        compressed("csr", rows, n),
        compressed("csc", columns, n),
        *(compressed(f"bsr {b}x{b}", -(-rows // b), counts[b], b * b) for b in BLOCKS),
        Format("dense", _dense_bytes(storage), n / max(1, math.prod(storage.axes))),
    )


def _format_chart(options: tuple[Format, ...]) -> Chart:
    rows = [(f.name, f.nbytes, f"{size_text(f.nbytes)}, {share(f.fill)} full") for f in options]
    return Chart("The nonzeros in other formats", _scaled(rows, min(f.nbytes for f in options)))


def size_text(n: int) -> str:
    power = min(6, (len(str(int(n * 1.0005))) - 1) // 3)
    return f"{n / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB'][power]}"


def share(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _dense_bytes(storage: Storage) -> int:
    return math.prod(storage.shape) * storage.data.itemsize


def _structure(survey: Survey) -> Iterator[Bar]:
    storage = survey.storage
    density = share(survey.nnz / (math.prod(storage.axes) or 1))
    yield Bar("entries", None, f"{survey.nnz:,}, in {density} of the places")
    yield Bar("slots", None, f"{storage.slots:,}")
    counts = {
        "padding": int(survey.padding.sum()),
        "explicit zeros": survey.zeros.count,
        "duplicates": survey.placed - survey.nnz,
        "out of range": survey.out_of_range.count,
    }
    yield from (Bar(name, None, f"{count:,}") for name, count in counts.items() if count)
    if len(storage.axes) > 1 and survey.nnz:
        yield Bar("bandwidth", None, f"{survey.below:,} below, {survey.above:,} above")


def _histogram(survey: Survey) -> list[Bar]:
    storage = survey.storage
    lines = storage.planes * (storage.columns if storage.by_column else storage.rows)
    lengths = survey.lengths
    if len(storage.axes) < 2 or not lengths:
        return []
    low, high = min(lengths), max(lengths)
    # A few very long rows are the usual trouble, and even bins would hide all the rest.
    if high > 32 * low:
        factor = math.ceil(((high + 1) / low) ** (1 / (_MOST_BARS - 1)))
        edges = [edge for n in range(_MOST_BARS) if (edge := low * factor**n) <= high]
    else:
        edges = list(range(low, high + 1, -((low - high - 1) // (_MOST_BARS - 1))))
    edges.append(high + 1)
    bins = [("0", empty)] if (empty := lines - lengths.total()) else []
    for start, stop in itertools.pairwise(edges):
        label = f"{start:,}" + f" to {stop - 1:,}" * (stop - start > 1)
        bins.append((label, sum(n for length, n in lengths.items() if start <= length < stop)))
    return _scaled([(label, n, f"{n:,}") for label, n in bins])


def _padding(survey: Survey) -> Chart:
    storage, padding = survey.storage, survey.padding
    if not (storage.n_batch and padding.any()):
        return Chart("", [])
    each, several = storage.slots // len(padding), len(padding) > _MOST_BARS
    bars = []
    for batch in (
        np.argsort(-padding, kind="stable")[:_MOST_BARS] if several else range(len(padding))
    ):
        label = bracketed(storage.slot_index(batch * each)[: storage.n_batch])
        bars.append(Bar(label, float(padding[batch] / each), f"{padding[batch]:,} of {each:,}"))
    worst = f": the worst {_MOST_BARS} of {len(padding):,}" * several
    return Chart(f"Padding by batch{worst}", bars)


def _scaled(rows: list[tuple[str, int, str]], usual: float = math.inf) -> list[Bar]:
    """Scale rows to bars. One far above `usual` runs off the scale, so as not to flatten all."""
    most = max([1, *(n for _, n, _ in rows if n <= 10 * usual)])
    return [Bar(label, min(2, n / most), text) for label, n, text in rows]
