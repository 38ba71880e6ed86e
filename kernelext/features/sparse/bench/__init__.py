"""This module times a matrix's products and conversion in each format that its library has."""

import functools
import math
import statistics
import time
import warnings
from typing import Any

import numpy as np

from kernelext.features.sparse.bench.matrix import Converter, TimedMatrix
from kernelext.model.sparse.figures import size_text
from kernelext.model.sparse.keys import BLOCKS
from kernelext.model.sparse.layout import Layout
from kernelext.model.sparse.timings import PRODUCTS, Measured, Timing
from kernelext.support import progress
from kernelext.support.errors import Unavailable, first_line
from kernelext.support.timer import Timer
from kernelext.support.wording import clip

SECONDS = 5.0  # after which no call is started, except on the array as given
_SECONDS_EACH = 0.06  # for one median, if five runs fit
_COLUMNS = 32
_MOST_BYTES = 2**28  # for a converted copy, unless the array is itself nearly as large
_MOST_OBJECTS = 50_000  # entries of LIL or DOK, which take microseconds each


def measure(array: Any, layout: Layout) -> Measured:
    """Time an array in each format. Its `layout` is validated before its library touches it."""
    _refuse_unfit(layout)
    deadline = time.perf_counter() + SECONDS
    storage = layout._storage
    timed = timed_matrix(array, layout)
    room = timed.free_bytes() // 4
    # A product may gather a row of the dense matrix for each entry.
    per_column = (sum(layout.shape) + layout.nnz) * max(4, storage.data.itemsize)
    if 2 * per_column > room:
        raise Unavailable(f"A product could take {size_text(2 * per_column)}, too much to spare.")
    columns = max(2, min(_COLUMNS, min(room, _MOST_BYTES) // per_column))
    values = np.random.default_rng(0).random((storage.columns, columns), np.float32) + 1
    operands = [timed.dense(values[:, 0].copy()), timed.dense(values)]
    own = layout.format + " {}x{}".format(*storage.block) * (layout.format in ("bsr", "bsc"))
    limit = min(room, max(_MOST_BYTES, 4 * layout.nbytes))
    # Libraries warn, say, that DIA suits this matrix badly. The times will show that.
    with warnings.catch_warnings(action="ignore"):
        timings = [_timing(timed, own, None, operands, math.inf)]
        for format in timed.formats:
            block, nbytes = _block_and_bytes(format, layout)
            name = format + f" {block}x{block}" * bool(block)
            if name == own:
                continue
            if reason := _obstacle(name, nbytes, layout, limit):
                timings.append(Timing(name, skipped=reason))
            else:
                convert = timed.converter(format, block)
                timings.append(_timing(timed, name, convert, operands, deadline))
    return Measured(timed.where, columns, tuple(timings))


def timed_matrix(array: Any, layout: Layout) -> TimedMatrix:
    if layout._storage.kind.startswith("torch"):
        from kernelext.features.sparse.bench.torch import TorchMatrix

        return TorchMatrix(array)
    if layout._storage.kind.startswith("jax"):
        from kernelext.features.sparse.bench.jax import JaxMatrix

        return JaxMatrix(array, layout.nnz, layout.padding > 0)
    from kernelext.features.sparse.bench.scipy import ScipyMatrix

    return ScipyMatrix(array)


def _refuse_unfit(layout: Layout) -> None:
    storage, kinds = layout._storage, {finding.kind for finding in layout.findings}
    is_strict = storage.kind.startswith("torch") and storage.pointers is not None
    if kinds & {"invalid", "out_of_range", *("duplicate", "unsorted") * is_strict}:
        raise Unavailable("The array breaks its format's rules, and a product could crash.")
    if len(layout.shape) != 2 or storage.n_batch or storage.n_dense:
        raise Unavailable("Products are timed for one matrix, with no batch or dense axes.")
    if any(size % side for size, side in zip(layout.shape, storage.block, strict=True)):
        raise Unavailable("The blocks don't divide the shape, and a product could crash.")
    if not layout.nnz:
        raise Unavailable("The matrix has no entries.")


def _block_and_bytes(format: str, layout: Layout) -> tuple[int, int]:
    """Return the side of the block to use in a format, or 0 for none, and the matrix's size."""
    sizes = {each.name: each.nbytes for each in layout.formats}
    if format in ("bsr", "bsc"):  # with the block that takes the fewest bytes
        blocks = {side: sizes[f"bsr {side}x{side}"] for side in BLOCKS}
        fitting = [side for side in blocks if not any(size % side for size in layout.shape)]
        side = min(fitting, key=blocks.__getitem__, default=0)
        return side, blocks.get(side, 0)
    if format == "dia":
        return 0, _dia_bytes(layout)
    if format == "lil":  # two lists for each row
        return 0, 128 * layout.shape[0]
    return 0, sizes.get(format.removeprefix("b"), sizes["coo"])


def _dia_bytes(layout: Layout) -> int:
    storage = layout._storage
    in_use = np.zeros(storage.rows + storage.columns, bool)
    for entries in storage.within(storage.whole):
        in_use[entries.column - entries.row] = True  # those below the diagonal count from the end
    return int(in_use.sum()) * storage.columns * storage.data.itemsize


def _obstacle(name: str, nbytes: int, layout: Layout, limit: int) -> str | None:
    if name in ("bsr", "bsc"):
        return "no square block divides the shape"
    if nbytes > limit:
        return f"it would take {size_text(nbytes)}"
    if name in ("lil", "dok") and max(layout.nnz, layout.shape[0]) > _MOST_OBJECTS:
        return "too slow at this size: it holds Python objects"
    return None


def _timing(
    timed: TimedMatrix, name: str, convert: Converter | None, operands: list[Any], deadline: float
) -> Timing:
    progress.step(f"Timing {name}")
    out_of_time = f"the {SECONDS:g} s for timing ran out"
    if time.perf_counter() >= deadline:
        return Timing(name, skipped=out_of_time)
    try:
        # The conversion whose result is kept also warms up the ones that are timed.
        matrix = convert() if convert else timed.original
        timed.wait(matrix)
        times = {"conversion": _median(Timer(convert, timed.wait), deadline) if convert else 0.0}
    except timed.refusals as error:
        return Timing(name, skipped=f"can't convert: {clip(first_line(error), 120)}")
    skipped = ""
    for product, operand in zip(PRODUCTS, operands, strict=True):
        timer = Timer(functools.partial(timed.multiply, matrix, operand), timed.wait)
        try:
            if time.perf_counter() < deadline:
                timer.warm_up()
            times[product] = _median(timer, deadline)
        except timed.refusals as error:
            skipped = skipped or f"can't multiply: {clip(first_line(error), 120)}"
    return Timing(name, **times, skipped=out_of_time if None in times.values() else skipped)


def _median(timer: Timer, deadline: float) -> float | None:
    """Return the median seconds of a call, or None if the deadline has passed."""
    if (left := deadline - time.perf_counter()) <= 0:
        return None
    # Slow work gets fewer runs, so that other formats have their turn.
    samples = timer.repeat(_SECONDS_EACH, 5, min(5 * _SECONDS_EACH, left))
    return statistics.median(each.total for each in samples)
