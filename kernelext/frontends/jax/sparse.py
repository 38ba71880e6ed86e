"""Sparse arrays among a cell's inputs and outputs, which JAX itself sees only as their buffers."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from kernelext.cell.reach import Found, Reach
from kernelext.errors import Unavailable
from kernelext.frontends.jax.staging import Staged
from kernelext.layouts import readers
from kernelext.layouts.layout import Layout
from kernelext.model import Finding, Stage
from kernelext.model.source import innermost_line
from kernelext.model.trace import Layouts

_BUFFERS = ("data", "indices", "indptr", "row", "col")


@dataclass(frozen=True)
class Sparse:
    label: str
    title: str  # "BCSR[8,6]"
    buffers: dict[str, Any]


def found_in(reach: Reach) -> Iterator[Found]:
    if module := sys.modules.get("jax.experimental.sparse"):
        yield from (
            f for f in reach.objects.values() if issubclass(type(f.value), module.JAXSparse)
        )


def among(reach: Reach, inputs: list[Found]) -> list[Found]:
    """Those with a buffer that the program reads."""
    read = {id(found.value) for found in inputs}
    return [f for f in found_in(reach) if read.intersection(map(id, vars(f.value).values()))]


def grown_outputs(staged: Staged, stage: Stage, known: Sequence[Finding]) -> Iterator[Finding]:
    """Broadcasting and the like multiply the stored values with no sparse primitive to show it."""
    given = sum(found.value.data.size for found in staged.sparse_inputs)
    nodes = {node.id: node for node in stage.nodes}
    if any(f.kind == "growth" for f in known) or any("fromdense" in n.op for n in stage.nodes):
        return
    ends = {node.name: node.inputs for node in stage.terminals if node.op == "output"}
    for label, size in staged.sparse_outputs.items():
        makers = [nodes[edge.node] for edge in ends.get(f"{label}.data", ()) if edge.node in nodes]
        if makers and size >= 2 * given > 0 and size > 2 * given / len(staged.sparse_inputs):
            message = f"`{label}` has {size:,} stored values, from the inputs' {given:,}."
            yield Finding("growth", innermost_line(makers[0].origins), message)


def by_buffer(arrays: list[Found]) -> dict[int, Sparse]:
    """Each under the id of each of its buffers. One that is shared goes with the first."""
    owners: dict[int, Sparse] = {}
    for label, value in arrays:
        buffers = {name: vars(value)[name] for name in _BUFFERS if name in vars(value)}
        title = f"{type(value).__name__}[{','.join(map(str, value.shape))}]"
        owners = dict.fromkeys(map(id, buffers.values()), Sparse(label, title, buffers)) | owners
    return owners


def layouts(arrays: list[Found]) -> Layouts:
    return Layouts({label: _later(label, value) for label, value in arrays})


def _later(label: str, value: Any) -> Callable[[], Layout]:
    """A trace keeps no device memory alive, so it can read the array only while that lives."""
    reference = weakref.ref(value)

    def read() -> Layout:
        if (array := reference()) is None:
            raise Unavailable(f"The array that `{label}` named is gone. Run the cell again.")
        return Layout(readers.read(array, copy=True), label)

    return read


def missing_nse(error: Exception) -> str | None:
    if not isinstance(error, jax.errors.ConcretizationTypeError) or "nse argument" not in str(
        error
    ):
        return None
    return (
        "The number of stored entries is part of a sparse array's shape, and values can't be "
        "counted while they are traced. Pass an upper bound, as in `fromdense(x, nse=100)`: "
        "spare slots become padding, and entries past it are dropped."
    )
