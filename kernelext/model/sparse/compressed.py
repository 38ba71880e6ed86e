"""These formats have a pointer to each row's or column's first slot: CSR, CSC, BSR, BSC, BCSR."""

import math
from dataclasses import dataclass, field

import numpy as np

from kernelext.model.sparse.storage import Entries, Problem, Storage, and_more, bracketed


@dataclass(eq=False, kw_only=True)
class Compressed(Storage):
    offsets: np.ndarray = field(repr=False)  # the pointers, with a row for each batch
    slack: bool = True  # whether slots may be left over after the last pointer

    def __post_init__(self) -> None:
        super().__post_init__()
        self.line = "block " * (self.block != (1, 1)) + ("column" if self.by_column else "row")
        self.area = math.prod(self.block)
        self.each = self.slot_shape[self.n_batch]  # indices in a batch
        self.lines = (self.columns if self.by_column else self.rows) // self.block[self.by_column]
        self.starts = self._checked()

    def entries(self, start: int, stop: int) -> Entries:
        first, last = start // self.area, -(-stop // self.area)
        line, minor = self._lines(first, last), self.indices[0].items[first:last]
        slot = np.arange(start, stop)
        if self.n_batch:  # a line past the batch's last is out of range, as it should be
            line -= line // (self.lines + 1) * (self.lines + 1)
        row, column = (minor, line) if self.by_column else (line, minor)
        if self.area > 1:
            (height, width), at = self.block, slot // self.area
            inner = slot - at * self.area
            down = inner // width
            row = row[at - first].astype(np.int64) * height + down
            column = column[at - first].astype(np.int64) * width + inner - down * width
        if len(self.axes) == 1:
            return self.placed(slot, [np.where(row == 0, column, -1)])
        return self.placed(slot, [*self.batch_of(slot), row, column])

    def is_padding(self, slots: np.ndarray) -> np.ndarray:
        at = (slots // self.area).astype(self.starts.dtype)
        line = np.searchsorted(self.starts, at, "right") - 1
        spare = line % (self.lines + 1) == self.lines
        # A broken pointer is reported once, and not again for each slot that it strands.
        return (self.is_zero(slots) & (spare | self.pads)) | (spare & bool(self.problems))

    def _lines(self, first: int, last: int) -> np.ndarray:
        """Return the pointer that each of these indices falls under, counting across batches."""
        ends = np.array([first, last - 1], self.starts.dtype)
        low, high = np.searchsorted(self.starts, ends, "right") - 1
        if high - low > last - first:  # mostly empty rows
            at = np.arange(first, last, dtype=self.starts.dtype)
            return np.searchsorted(self.starts, at, "right") - 1
        edges = np.concatenate([[first], self.starts[low + 1 : high + 1], [last]])
        lines = np.arange(low, high + 1, dtype=np.int32 if len(self.starts) < 2**31 else np.int64)
        return np.repeat(lines, edges[1:] - edges[:-1])

    def _checked(self) -> np.ndarray:
        """Return pointers that are safe to follow, and record a problem for each repair."""
        offsets, name = self.offsets, self.pointers.name if self.pointers else ""
        if (extra := offsets.shape[1] - self.lines - 1) != 0:
            message = f"`{name}` has {offsets.shape[1]:,} items, and {self.lines:,} {self.line}s"
            message += f" need {self.lines + 1:,}. Don't compute with this array."
            self.problems.append(Problem("invalid", message))
            mode = "edge" if offsets.size else "constant"
            offsets = np.pad(offsets, ((0, 0), (0, max(0, -extra))), mode)[:, : self.lines + 1]  # type: ignore[call-overload]
        self._report(offsets[:, :1] != 0, offsets, "starts at {start}, not at 0")
        decreasing = "ends at {stop}, before it starts at {start}"
        self._report(offsets[:, 1:] < offsets[:, :-1], offsets, decreasing)
        stored = f"the {self.each:,} that are stored"
        self._report(offsets[:, 1:] > self.each, offsets, f"ends at {{stop}}, past {stored}")
        if not (self.slack or self.problems):
            short = (offsets[:, 1:] < self.each) & (np.arange(self.lines) == self.lines - 1)
            self._report(short, offsets, f"ends at {{stop}}, short of {stored}")
        if self.problems:
            offsets = np.maximum.accumulate(np.clip(offsets.astype(np.int64), 0, self.each), 1)
        if self.n_batch or self.slots > np.iinfo(offsets.dtype).max:
            offsets = offsets.astype(np.int64) + np.arange(len(offsets))[:, None] * self.each
        return offsets.ravel()

    def _report(self, wrong: np.ndarray, offsets: np.ndarray, what: str) -> None:
        if not (count := int(np.count_nonzero(wrong))):
            return
        batch, line = divmod(int(wrong.argmax()), wrong.shape[1])
        start, stop = offsets[batch, line], offsets[batch, min(line + 1, self.lines)]
        index = tuple(np.unravel_index(batch, self.slot_shape[: self.n_batch]))
        where = f"{self.line} {line}" + f" of batch {bracketed(index)}" * bool(self.n_batch)
        name = self.pointers.name if self.pointers else ""
        fault = what.format(start=start, stop=stop) + and_more(count)
        message = f"In `{name}`, {where} {fault}. Don't compute with this array."
        slot = batch * self.each + max(0, min(int(start), self.each - 1))
        self.problems.append(Problem("invalid", message, slot * self.area if self.slots else None))
