"""This module finds two programs that write one element, or read what the other writes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelext.backends.torch.triton.call import Place
from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import places
from kernelext.emulators.triton.memory import Located, Memory
from kernelext.emulators.triton.order import Order

_READ, _WRITE, _UPDATE = "reads", "writes", "atomically updates"
_CONFLICTS = {_READ: (_WRITE, _UPDATE), _UPDATE: (_WRITE, _READ), _WRITE: (_WRITE, _UPDATE, _READ)}
_ANY_ORDER = "A GPU runs programs in any order, or at the same time"


class _Shadow:
    """For each cell of a storage, a Shadow keeps the last two programs' accesses of each kind."""

    def __init__(self, nbytes: int, size: int) -> None:
        self._nbytes, self._size = nbytes, size
        self.tables: dict[tuple[str, int], np.ndarray] = {}

    def cells(self, indices: np.ndarray, size: int) -> np.ndarray:
        """Return the cells of each element, along a further axis. A cell is the smallest access."""
        if size < self._size:
            self.tables = {k: np.repeat(v, self._size // size) for k, v in self.tables.items()}
            self._size = size
        parts = size // self._size
        return indices[..., None] if parts == 1 else indices[..., None] * parts + np.arange(parts)

    def table(self, kind: str, age: int = 0) -> np.ndarray:
        if (kind, age) not in self.tables:
            self.tables[kind, age] = np.zeros(self._nbytes // self._size, np.int32)
        return self.tables[kind, age]


class Watched(Memory):
    """This memory remembers who touched each element of the storages that may be written."""

    def __init__(self, written: list[np.ndarray]) -> None:
        super().__init__()
        self.order = Order()
        self.warnings: dict[Place, str] = {}
        self._shadows = {id(storage): _Shadow(storage.size, 8) for storage in written}
        self._is_atomic = False

    def read(self, found: Located) -> np.ndarray:
        self._touch(found, _READ)
        return super().read(found)

    def write(self, found: Located, values: np.ndarray) -> None:
        self._touch(found, _WRITE, values)
        super().write(found, values)
        if (lost := _differ(super().read(found), values)).any():
            message = f"writes different values to {_element(found, lost)} in one store"
            raise Fault("undefined", f"{message}. A GPU keeps any one of them")

    @contextlib.contextmanager
    def atomically(
        self, addresses: np.ndarray, dtype: np.dtype, verb: str, acquires: bool, releases: bool
    ) -> Iterator[None]:
        """Order the programs by the one atomic access that is made in the `with` block."""
        held = []
        for found in self.locate(addresses, dtype, verb):
            if shadow := self._shadows.get(id(found.buffer.storage)):
                held.append((shadow, shadow.cells(found.indices, dtype.itemsize)))
        earlier = [int(n) for s, at in held for n in np.unique(s.table("release")[at]) if n]
        self.order.acquire(earlier if acquires else [])
        for found in self.locate(addresses, dtype, verb):
            self._touch(found, _UPDATE, only_reads=verb == _READ)
        self._is_atomic = True
        try:
            yield
        finally:
            self._is_atomic = False
        if releases:
            release = self.order.release(earlier)
            for shadow, cells in held:
                shadow.table("release")[cells] = release

    def _touch(
        self, found: Located, kind: str, values: Any = None, only_reads: bool = False
    ) -> None:
        shadow = self._shadows.get(id(found.buffer.storage))
        if shadow is None or self._is_atomic:
            return
        cells, first_own = (
            shadow.cells(found.indices, found.elements.itemsize),
            self.order.first_own,
        )
        for (other, _), table in shadow.tables.items():
            # A volatile load is how a program waits for a plain store.
            if other in _CONFLICTS[kind] and not only_reads:
                accesses = table.take(cells)
                if (theirs := accesses[(accesses < first_own) & (accesses > 0)]).size:
                    for access in np.unique(theirs).tolist():
                        if not self.order.comes_first(access):
                            lanes = (accesses == access).any(-1)
                            self._report(found, kind, values, lanes, other, access)
        if only_reads:
            return
        table = shadow.table(kind)
        last = table.take(cells)
        if (is_theirs := (last < first_own) & (last > 0)).any():
            shadow.table(kind, 1)[cells[is_theirs]] = last[is_theirs]
        table[cells] = self.order.access(places.here())

    def _report(
        self, found: Located, kind: str, values: Any, lanes: np.ndarray, other: str, number: int
    ) -> None:
        access, here = self.order.accesses[number], places.here()
        there = f" on line {access.place.line}" * (access.place != here)
        there += f" of `{access.place.text.name}`" * (access.place.text != here.text)
        who = f"which program {access.program} {'also ' * (kind == other)}{other}{there}"
        harmful = lanes & _differ(Memory.read(self, found), values) if kind == _WRITE else lanes
        if harmful.any() or other == _UPDATE:
            element = _element(found, harmful if harmful.any() else lanes)
            raise Fault("undefined", f"{kind} {element}, {who}. {_ANY_ORDER}")
        message = f"Program {self.order.program} writes {_element(found, lanes)}, {who}."
        harmless = "That changes nothing on these inputs, as the element already has that value."
        self.warnings.setdefault(here, f"{message} {harmless}")


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    differs: np.ndarray = a != b
    return differs & ((a == a) | (b == b)) if differs.any() else differs


def _element(found: Located, lanes: np.ndarray) -> str:
    size = found.elements.itemsize
    return found.buffer.element(int(found.indices[lanes][0]) * size, size)
