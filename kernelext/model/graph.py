"""This module defines one type of node for jaxpr equations, FX nodes and HLO instructions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kernelext.model.source import FromSource, Origin


class Value(NamedTuple):
    shape: tuple[int | str, ...]  # a symbolic size is its expression
    dtype: str  # NumPy's spelling: "float32", "bfloat16", "bool"


class Edge(NamedTuple):
    node: int
    output: int


@dataclass(frozen=True)
class Node(FromSource):
    """A Node is an operation or, in a stage's `terminals`, a point where values enter or leave."""

    id: int  # unique among a stage's nodes and terminals; producers come before their users
    op: str
    name: str = ""  # an operation's variable in the text; a terminal's label
    inputs: tuple[Edge, ...] = field(default=(), repr=False)
    outputs: tuple[Value, ...] = ()
    group: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = field(default=(), repr=False)
    text_line: int | None = field(default=None, repr=False)
    details: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    opens: str | None = field(default=None, repr=False)  # the subgroup that holds its body
    layout: str | None = field(default=None, repr=False)  # a sparse input's format and shape
    sharding: str | None = field(default=None, repr=False)  # of its first output
    flops: int | None = field(default=0, repr=False)  # in all of its runs; None if unknown
    nbytes: int = field(default=0, repr=False)  # read and written in all of its runs, unfused
    runs: int | None = field(default=1, repr=False)  # the trip counts of the loops around it
    backward: bool = field(default=False, repr=False)
    # For a Ref: "read", "write", "accumulate", "create" or "free". Else an effect such as "print".
    effect: str | None = field(default=None, repr=False)
    ref: str | None = field(default=None, repr=False)  # that Ref's name
    index: str | None = field(default=None, repr=False)  # the part that is touched: "[1:3, i]"
    after: tuple[int, ...] = field(default=(), repr=False)  # nodes whose effects must come first
    # If any size is symbolic: each output's shape in this trace, from which its bytes are counted.
    present_shapes: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    @property
    def shapes(self) -> tuple[tuple[int | str, ...], ...]:
        return tuple(value.shape for value in self.outputs)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(value.dtype for value in self.outputs)
