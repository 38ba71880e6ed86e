"""This module defines the result of `%irdiff`, which compares two traces."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from kernelext.model.estimate import Estimate
from kernelext.model.graph import Node
from kernelext.model.result import Result
from kernelext.model.source import Finding, Source
from kernelext.model.stage import Kernel, Stage

Status = Literal["same", "added", "removed", "changed"]
Item = TypeVar("Item", Node, Kernel)

MARKS = {"same": " ", "added": "+", "removed": "-", "changed": "~"}
_MOST_LISTED = 200


def function_of(call: Node) -> str:
    return re.sub(r" #\d+$", "", call.opens or "")


class Difference(NamedTuple):
    name: str  # such as "result", "operand 1" or "axes"
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.name} {self.before} → {self.after}"


@dataclass(frozen=True, repr=False, slots=True)
class Pair(Generic[Item]):
    """A Pair is an operation or a kernel, with its counterpart in the other trace if it has one."""

    before: Item | None
    after: Item | None
    differences: tuple[Difference, ...] = ()
    inside: tuple[Node, ...] = ()  # the body of a library's function that was added or removed
    seconds: tuple[float | None, float | None] = (None, None)  # of a kernel, if both were timed

    @property
    def status(self) -> Status:
        if self.before is None or self.after is None:
            return "added" if self.before is None else "removed"
        return "changed" if self.differences else "same"

    @property
    def latest(self) -> Item:
        """Return the item from the later trace or, if it was removed, from the earlier."""
        item = self.after or self.before
        assert item
        return item

    @property
    def lines(self) -> tuple[int, ...]:
        return self.latest.lines

    def _described(self, name: str) -> str:
        where = [f"line {', '.join(map(str, self.lines))}"] * bool(self.lines)
        where += ["backward"] * self.latest.backward
        what = "; ".join(map(str, self.differences))
        title = f"{name} ({'; '.join(where)})" if where else name
        return f"{MARKS[self.status]} {title}" + f": {what}" * bool(what)


class OperationPair(Pair[Node]):
    __slots__ = ()

    @property
    def op(self) -> str:
        """Return the operation or, for a whole call of a library's function, that function."""
        return function_of(self.latest) if self.inside else self.latest.op

    @property
    def group(self) -> tuple[str, ...]:
        return self.latest.group

    def __repr__(self) -> str:
        return self._described(self.op)


class KernelPair(Pair[Kernel]):
    __slots__ = ()

    @property
    def name(self) -> str:
        return self.latest.name

    def __repr__(self) -> str:
        return self._described(self.name)


class Line(NamedTuple):
    number: int
    text: str


class LinePair(NamedTuple):
    before: Line | None
    after: Line | None
    status: Status


class Text(NamedTuple):
    """A Text compares a stage that has no graph, line by line."""

    before: Stage
    after: Stage
    lines: Sequence[LinePair]


@dataclass(frozen=True)
class Side:
    """A Side sums up one of the two traces. A figure is None if it wasn't available."""

    label: str
    target: str
    target_title: str
    attached: bool
    operations: int
    flops: int | None
    nbytes: int | None  # read and written, if nothing were fused
    launches: int | None
    kernel_bytes: int | None  # read and written by the kernels
    seconds: float | None
    sources: tuple[Source, ...] = field(repr=False)
    estimate: Estimate | None = None


@dataclass(repr=False)
class Diff(Result):
    before: Side
    after: Side
    stages: tuple[str, ...]  # the names of the stages whose operations were compared
    operations: tuple[OperationPair, ...]  # all of them, in the later program's order
    kernels: tuple[KernelPair, ...] | None  # None if a finding says why not
    findings: tuple[Finding, ...]
    text: Text | None = None  # if --stage named a stage that has no graph
    as_text: bool = False

    @cached_property
    def added(self) -> tuple[OperationPair, ...]:
        return self._operations("added")

    @cached_property
    def removed(self) -> tuple[OperationPair, ...]:
        return self._operations("removed")

    @cached_property
    def changed(self) -> tuple[OperationPair, ...]:
        return self._operations("changed")

    @property
    def added_kernels(self) -> tuple[KernelPair, ...]:
        return self._kernels("added")

    @property
    def removed_kernels(self) -> tuple[KernelPair, ...]:
        return self._kernels("removed")

    @property
    def changed_kernels(self) -> tuple[KernelPair, ...]:
        return self._kernels("changed")

    @property
    def flops(self) -> int | None:
        """Return the later trace's FLOPs less the earlier's. So do `nbytes` and `seconds`."""
        return self._change("flops")

    @property
    def nbytes(self) -> int | None:
        return self._change("nbytes")

    @property
    def seconds(self) -> float | None:
        return self._change("seconds")

    @property
    def estimated_seconds(self) -> float | None:
        """Return the change in estimated time, or None if either side has only a lower bound."""
        before, after = (
            side.estimate.seconds if side.estimate and not side.estimate.gaps else None
            for side in (self.before, self.after)
        )
        return None if before is None or after is None else after - before

    @property
    def estimated_peak_bytes(self) -> int | None:
        before, after = self.before.estimate, self.after.estimate
        if before and after and before.peak_is_whole and after.peak_is_whole:
            return after.peak_bytes - before.peak_bytes
        return None

    def _operations(self, status: Status) -> tuple[OperationPair, ...]:
        return tuple(pair for pair in self.operations if pair.status == status)

    def _kernels(self, status: Status) -> tuple[KernelPair, ...]:
        return tuple(pair for pair in self.kernels or () if pair.status == status)

    def _change(self, figure: str) -> Any:
        before, after = getattr(self.before, figure), getattr(self.after, figure)
        return None if before is None or after is None else after - before

    def __repr__(self) -> str:
        pairs = [pair for pair in self.operations if pair.status != "same"]
        if not pairs:
            return "Diff(the same operations)"
        more = [f"… {len(pairs) - _MOST_LISTED:,} more"] * (len(pairs) > _MOST_LISTED)
        rows = "".join(f"  {row}\n" for row in [*map(repr, pairs[:_MOST_LISTED]), *more])
        return f"Diff(\n{rows})"
