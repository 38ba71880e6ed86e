"""These are the messages that the timeline of `%%refs` is sent."""

from msgspec import Struct

from kernelext.model import Finding, Place
from kernelext.model.refs import Block
from kernelext.views.messages import Source

Turn = tuple[tuple[int, ...], tuple[int, ...], bool]  # grid step, iteration, and whether backward


class Lane(Struct):
    name: str
    shape: tuple[int, ...]
    type: str
    role: str


class Bins(Struct):
    """Bins are a map of a whole Ref. Each string has one character for each bin, row by row."""

    bins: list[int]  # how many rows and columns
    levels: str
    touched: str


class Frame(Struct):
    """A Frame is one event's window on its Ref, which is drawn as a matrix of `size`."""

    index: str
    touched: int
    size: tuple[int, int]
    rows: list[int]
    labels: list[str]
    columns: list[int]
    counts: list[list[int]]
    values: list[list[list[tuple[str, str]]]]  # before and (unless read) after; brief and in full
    map: Bins | None
    blocks: list[tuple[str, Block]]


class Timeline(Struct):
    """A Timeline has one entry for each event in `lane`, `kind`, `origin` and `turn`."""

    heading: str
    sources: list[Source]
    origins: list[tuple[Place, ...]]
    findings: tuple[Finding, ...]
    lanes: list[Lane]
    lane: list[int]
    kind: str
    origin: list[int]
    turn: list[int]
    turns: list[Turn]
    problems: dict[int, tuple[str, ...]]
    frames: list[Frame]
