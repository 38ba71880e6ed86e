"""Sparse arrays among a cell's inputs and outputs, which JAX itself sees only as their buffers."""

import contextlib
import itertools
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax

from kernelext.cell import files
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.errors import Unavailable
from kernelext.layouts import readers
from kernelext.layouts.layout import Layout
from kernelext.model import Finding
from kernelext.model.trace import Layouts

_BUFFERS = ("data", "indices", "indptr", "row", "col")
_FROM_NOTHING = re.compile("fromdense|from_scipy|empty|eye|random|extract|sampled")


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


@contextlib.contextmanager
def watching_growth(program: Program, reach: Reach, findings: list[Finding]) -> Iterator[None]:
    """Most operations that multiply the stored values have no primitive, so watch the results."""
    if not (module := sys.modules.get("jax.experimental.sparse")):
        yield
        return
    create = module.JAXSparse.__init__
    largest = max((found.value.data.size for found in found_in(reach)), default=0)

    def created(array: Any, buffers: Any, **rest: Any) -> None:
        nonlocal largest
        create(array, buffers, **rest)
        size, before = getattr(buffers[0], "size", 0), largest
        largest = max(size, before)
        if size <= 2 * before:
            return
        # Above this call are the array's constructor and then whatever asked for it.
        stack = [(f.f_code, line) for f, line in traceback.walk_stack(sys._getframe(2))]
        inside = list(itertools.takewhile(lambda at: not files.is_users(at[0].co_filename), stack))
        line = next((n for code, n in stack if code.co_filename == program.filename), None)
        if before and inside and not any(_FROM_NOTHING.search(c.co_name) for c, _ in inside):
            message = (
                f"This makes a sparse array of {size:,} stored values, from at most {before:,}."
            )
            findings.append(
                Finding("growth", line, message + " `sum_duplicates(nse=...)` may shrink it.")
            )

    with mock.patch.object(module.JAXSparse, "__init__", created):
        yield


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
