"""This module handles a cell's sparse inputs, which JAX itself sees only as their buffers."""

import contextlib
import itertools
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.request import Request, is_within
from kernelext.model import Finding
from kernelext.model.sparse.host import Host
from kernelext.model.sparse.layout import Layout
from kernelext.model.trace import Layouts
from kernelext.support.errors import Unavailable, UsageError
from kernelext.support.users_code import is_users

_BUFFERS = ("data", "indices", "indptr", "row", "col")
_FROM_NOTHING = re.compile("fromdense|from_scipy|empty|eye|random|extract|sampled")


@dataclass(frozen=True)
class Input:
    """An Input is drawn as one box. It is an array, or a sparse array with several buffers."""

    label: str
    positions: dict[int, int]  # from the number of a program's input to the number of its buffer
    layout: str | None = None  # "BCSR[8,6]"
    buffers: dict[str, Any] = field(default_factory=dict)  # each buffer's type, by name


def found_in(reach: Reach) -> Iterator[Found]:
    if module := sys.modules.get("jax.experimental.sparse"):
        kind = module.JAXSparse
        yield from (f for f in reach.objects.values() if issubclass(type(f.value), kind))


def among(reach: Reach, inputs: list[Found]) -> list[Found]:
    """Return the sparse arrays that have a buffer among the program's inputs."""
    read = {id(found.value) for found in inputs}
    return [f for f in found_in(reach) if read.intersection(map(id, vars(f.value).values()))]


def drop_mapped_axes(reach: Reach, request: Request) -> None:
    """Drop --vmap's axes from sparse arrays' shapes, in place. The caller must restore them."""
    named = [each for transform in request.transforms for each in transform.axes]
    for label, array in found_in(reach):
        axes = [axis for name, axis in named if is_within(label, name)]
        if any(axes) or len(axes) > getattr(array, "n_batch", 0):
            raise UsageError(
                f"--vmap maps a sparse array over its first batch axis only. Make `{label}` "
                "with `n_batch=1`, and leave out the axis."
            )
        array.shape = array.shape[len(axes) :]


@contextlib.contextmanager
def watching_growth(program: Program, reach: Reach, findings: list[Finding]) -> Iterator[None]:
    """Report sparse results that have far more stored values. Most come from no one primitive."""
    if "jax.experimental.sparse" not in sys.modules:
        yield
        return
    findings += hooks.SPARSE_GROWTH.findings()
    largest = max((found.value.data.size for found in found_in(reach)), default=0)

    def created(create: Any, array: Any, buffers: Any, **rest: Any) -> None:
        nonlocal largest
        create(array, buffers, **rest)
        size, before = getattr(buffers[0], "size", 0), largest
        largest = max(size, before)
        if size <= 2 * before:
            return
        # Above this call are the patch, the array's constructor and then whatever asked for it.
        stack = [(f.f_code, line) for f, line in traceback.walk_stack(sys._getframe(3))]
        inside = list(itertools.takewhile(lambda at: not is_users(at[0].co_filename), stack))
        line = next((n for code, n in stack if code.co_filename == program.filename), None)
        if before and inside and not any(_FROM_NOTHING.search(c.co_name) for c, _ in inside):
            message = (
                f"This makes a sparse array of {size:,} stored values, from at most {before:,}. "
                "`sum_duplicates(nse=...)` may shrink it."
            )
            findings.append(Finding("growth", line, message))

    with hooks.SPARSE_GROWTH.wrapping({"JAXSparse.__init__": created}):
        yield


def terminals(inputs: list[Found], arrays: list[Found]) -> list[Input]:
    """Gather the program's inputs into Inputs. A shared buffer goes with the first array."""
    owners: dict[int, tuple[Input, int]] = {}
    for label, value in arrays:
        buffers = {name: vars(value)[name] for name in _BUFFERS if name in vars(value)}
        title = f"{type(value).__name__}[{','.join(map(str, value.shape))}]"
        owner = Input(label, {}, title, {name: jax.typeof(b) for name, b in buffers.items()})
        owners = {id(buffer): (owner, at) for at, buffer in enumerate(buffers.values())} | owners
    drawn = {}
    for position, (label, value) in enumerate(inputs):
        owner, at = owners.get(id(value)) or (Input(label, {}), 0)
        owner.positions[position] = at
        drawn[id(owner)] = owner
    return list(drawn.values())


def layouts(arrays: list[Found]) -> Layouts:
    """Return readers that hold each array weakly, so that a trace keeps no device memory alive."""
    return Layouts({label: partial(_layout, label, weakref.ref(value)) for label, value in arrays})


def _layout(label: str, reference: Callable[[], Any]) -> Layout:
    from kernelext.backends.jax.sparse_buffers import read_jax

    if (array := reference()) is None:
        raise Unavailable(f"The array that `{label}` named is gone. Run the cell again.")
    storage = read_jax(array, Host(copy=True))
    assert storage is not None
    return Layout(storage, label)


def missing_nse(error: Exception) -> str | None:
    needs_value = isinstance(error, jax.errors.ConcretizationTypeError)
    if not needs_value or "nse argument" not in str(error):
        return None
    return (
        "The number of stored entries is part of a sparse array's shape, and values can't be "
        "counted while they are traced. Pass an upper bound, as in `fromdense(x, nse=100)`: "
        "spare slots become padding, and entries past it are dropped."
    )
