"""These are the messages that the diff widget is sent."""

from msgspec import UNSET, Struct, UnsetType

from kernelext.model import Finding
from kernelext.model.diff import Difference, Status
from kernelext.views.diff.folds import Fold
from kernelext.views.diff.words import Figure

ListName = str | int  # "operation", "kernel" or "stage"; or a kernel's index, for its code
CodeLine = tuple[int, str, str, list[tuple[int, int]]]  # number, text, highlighting, edited parts


class Item(Struct):
    """An Item describes an operation or a kernel, on one side of a row."""

    name: str
    note: str
    tags: list[str] | UnsetType = UNSET
    source: tuple[str, str, str] | UnsetType = UNSET  # a line's place, text and highlighting
    path: str | UnsetType = UNSET


class Pair(Struct):
    index: int
    status: Status
    sides: list[Item | None]
    differences: list[Difference]
    lines: tuple[int, ...]


class CodePair(Struct):
    index: int
    status: Status
    code: list[CodeLine | None]


Row = Pair | CodePair | Fold


class Tab(Struct):
    name: ListName
    title: str
    counts: dict[str, int]  # by status
    rows: list[Row]


class Comparison(Struct):
    sides: list[tuple[str, str]]  # each trace's label and target
    stages: tuple[str, ...]
    figures: list[Figure]
    times: list[Figure]  # by kernel
    findings: tuple[Finding, ...]
    lists: list[Tab]
