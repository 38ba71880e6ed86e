"""These are the messages that the widget of `%sparse` is sent, and the sizes of their pieces."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from kernelext.model.sparse.figures import Chart
from kernelext.model.sparse.storage import Problem
from kernelext.model.sparse.timings import Table

CELLS = 400  # along a side of a tile
CLOSE = 72  # a window no larger than this has its entries listed
PAGE = 128  # slots or pointers in one answer

State = Literal["padding", "zero", "duplicate", "unsorted", "out_of_range", "invalid"]
Axes = Literal["both", "row", "column", "none"]  # which of the picture's axes the array has
Position = tuple[int, int, int]  # plane, row and column


class Cell(Struct):
    row: int
    column: int
    slots: list[int]
    text: str
    full: str
    value: float | None
    states: list[State]


class Tile(Struct):
    plane: int
    top: int
    left: int
    cell: tuple[int, int]  # height and width
    shape: tuple[int, int]
    counts: list[int]
    cells: list[Cell] | None


class Item(Struct):
    """An Item is a slot, with its entry's `place`, or a pointer, with the range of its `slots`."""

    texts: list[str]
    states: list[State]
    place: Position | UnsetType | None = UNSET
    slots: list[int] | UnsetType | None = UNSET


class Pointers(Struct):
    name: str
    line: str  # what a pointer starts, such as "row"
    each: int  # in one batch
    count: int


class Summary(Struct):
    findings: list[Problem]
    charts: list[Chart]
    times: Table | None
    slots: list[Item]
    pointers: list[Item]


class Layout(Struct):
    label: str
    heading: str
    note: str
    rows: int
    columns: int
    planes: tuple[int, ...]
    axes: Axes
    signed: bool  # if not, entries are coloured by magnitude
    block: tuple[int, int]
    by_column: bool
    slot_shape: tuple[int, ...]
    batch_axes: int
    buffers: list[str]
    pointers: Pointers | None
    tile: Tile
    summary: Summary | UnsetType = UNSET
