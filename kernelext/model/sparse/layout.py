"""This module defines the result of `%sparse`."""

import operator
import zlib
from functools import cached_property
from typing import Any

import numpy as np

from kernelext.model.result import Result
from kernelext.model.source import Finding
from kernelext.model.sparse import figures, findings, picture
from kernelext.model.sparse.direct import Dense
from kernelext.model.sparse.figures import Bar, Chart, Format
from kernelext.model.sparse.storage import Problem, Storage
from kernelext.model.sparse.survey import Survey
from kernelext.model.sparse.timings import Measured, Recommendation, Table, Timing
from kernelext.support import progress, slots
from kernelext.support.errors import Unavailable, UsageError

_MOST_BINS = 8192
Batch = int | tuple[int, ...]


class Layout(Result):
    """A Layout is a sparse array's pattern and storage. Reading a count validates the array."""

    def __init__(
        self, storage: Storage, label: str = "", formats: bool = False, text: bool = False
    ) -> None:
        self.format, self.shape, self.dtype = storage.format, storage.shape, storage.data.dtype
        self.stored, self.note = storage.slots, storage.note
        self.buffers = storage.buffers
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers)
        self.label, self.shows_formats, self.as_text = label, formats, text
        self._storage, self._picture = storage, picture.Picture(storage)
        self._as_read = self._checksum()
        self._measured: Measured | None = None

    @property
    def timings(self) -> tuple[Timing, ...]:
        """Return what `--bench` measured for each format, starting with the array as given."""
        return self._measured.timings if self._measured else ()

    @property
    def recommendations(self) -> tuple[Recommendation, ...]:
        """Return the format that `--bench` found best for each kind of product."""
        return self._measured.recommendations if self._measured else ()

    @property
    def nnz(self) -> int:
        """Count the distinct positions in range that have a slot, even one that holds zero."""
        return self._survey.nnz

    @property
    def padding(self) -> int:
        return int(self._survey.padding.sum())

    @property
    def padding_per_batch(self) -> np.ndarray:
        return self._survey.padding.reshape(self.shape[: self._storage.n_batch]).copy()

    @property
    def duplicates(self) -> int:
        """Count the slots whose position an earlier slot already has."""
        return self._survey.placed - self.nnz

    @property
    def explicit_zeros(self) -> int:
        return self._survey.zeros.count

    @property
    def bandwidth(self) -> tuple[int, int] | None:
        """Return how far entries reach below and above the diagonal, given two sparse axes."""
        return (self._survey.below, self._survey.above) if len(self._storage.axes) > 1 else None

    @property
    def two_four(self) -> bool | None:
        """Say, for a dense array, whether each aligned four along the last axis has two zeros."""
        if not isinstance(self._storage, Dense):
            return None
        return self._fours is not None and self._fours[0] == 0

    @cached_property
    def formats(self) -> tuple[Format, ...]:
        whole = self.shows_formats or self._survey.blocks.covered == self._survey.nonzeros
        return figures.formats(self._survey if whole else Survey(self._unchanged(), True))

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(Finding(kind, None, message) for kind, message, _ in self._problems)

    def density(self, bins: int = 256, batch: Batch | None = None) -> np.ndarray:
        """Count the slots in each of `bins` x `bins` cells, in one batch or in all."""
        if not (isinstance(bins, int | np.integer) and 1 <= bins <= _MOST_BINS):
            raise UsageError(f"bins is a whole number from 1 to {_MOST_BINS}, not {bins!r}.")
        plane = None if batch is None else self._plane(batch)
        return picture.density(self._unchanged(), int(bins), plane)

    def plot(self, ax: Any = None, batch: Batch | None = None) -> Any:
        """Draw one batch's pattern, by default the first's, and return the matplotlib figure."""
        return slots.views().plot(self, ax, 0 if batch is None else self._plane(batch))

    def __repr__(self) -> str:
        return f"Layout({self.format}, shape={self.shape}, {self.dtype}, stored={self.stored})"

    @cached_property
    def _survey(self) -> Survey:
        progress.step("Validating")
        return Survey(self._unchanged(), all_blocks=self.shows_formats)

    @cached_property
    def _fours(self) -> tuple[int, int | None] | None:
        storage = self._unchanged()
        fits = isinstance(storage, Dense) and storage.columns % 4 == 0
        return storage.crowded_fours() if fits else None  # type: ignore[attr-defined]

    @property
    def _table(self) -> Table | None:
        return self._measured.table() if self._measured else None

    @cached_property
    def _problems(self) -> list[Problem]:
        storage = self._unchanged()
        found = list(findings.problems(self._survey))
        count, slot = self._fours or (0, None)
        if slot is not None and self.nnz <= self.stored / 2:
            found.append(findings.crowded(storage, count, slot))
        return found

    @cached_property
    def _charts(self) -> list[Chart]:
        facts = []
        if self.two_four is not None:
            text = "no: the last axis isn't a multiple of 4"
            if self._fours:
                text = f"no: {self._fours[0]:,} of {self.stored // 4:,} groups of 4 are too full"
            facts.append(Bar("2:4", None, "yes" if self.two_four else text))
        return figures.charts(self._survey, facts, self.formats if self.shows_formats else ())

    def _plane(self, batch: Batch) -> int:
        shape = self._storage.plane_shape
        try:
            index = tuple(map(operator.index, batch if isinstance(batch, tuple) else (batch,)))
            return int(np.ravel_multi_index(index, shape or (1,)))
        except (TypeError, ValueError):
            raise UsageError(f"There is no batch {batch!r}: the batches are {shape}.") from None

    def _unchanged(self) -> Storage:
        """Return the storage, unless the user's array, whose buffers it may borrow, has changed."""
        if self._checksum() != self._as_read:
            raise Unavailable("The array has changed in place since it was read. Read it again.")
        return self._storage

    def _checksum(self) -> list[int]:
        samples = (b.items[:: len(b.items) // 4096 + 1] for b in self.buffers)
        return [zlib.crc32(s[(slice(None), *[slice(4)] * (s.ndim - 1))].tobytes()) for s in samples]
