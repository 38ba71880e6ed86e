"""This module has the form in which pickled values travel, and reads them back."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelext.features.engine.memory import Block, Layout
from kernelext.features.engine.pieces import Digests, Pieces
from kernelext.support.errors import UsageError, first_line


@dataclass(frozen=True, slots=True)
class Call:
    """A Call is pickled so that it arrives as the result of `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclass(frozen=True)
class Parcel:
    labels: tuple[str, ...]  # of the values, in their order
    body: Digests
    layout: Layout

    @property
    def digests(self) -> list[bytes]:
        arrays = (name for block in self.layout.shipped for name in block.digests)
        return list(dict.fromkeys([*self.body, *arrays]))


class Unpacker(pickle.Unpickler):
    """An Unpacker reads a Parcel. `known` has the objects that its sender referred to by number."""

    def __init__(
        self, parcel: Parcel, pieces: Pieces, old: Sequence[Block] = (), known: Sequence[Any] = ()
    ) -> None:
        super().__init__(io.BytesIO(b"".join(pieces[name] for name in parcel.body)))
        self.parcel, self.known = parcel, known
        self.blocks = [*old, *(each.arrive(pieces) for each in parcel.layout.shipped)]
        self.namespaces: list[Any] = []  # the modules or dictionaries for the user's globals
        self.reused: set[int] = set()  # the ids of the objects that an earlier run left
        self.devices: set[Any] = set()  # those that the parcel names

    def values(self, where: str, advice: str = "") -> list[Any]:
        found = []
        for label in self.parcel.labels:
            try:
                found.append(self.load())
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(
                    f"{label[0].upper()}{label[1:]} can't be rebuilt {where}. "
                    f"{first_line(error).rstrip('.')}. Nothing was changed. {advice}".strip()
                ) from None
        self.memo.clear()  # as in `Packer.parcel`
        return found

    def place(self, number: int) -> tuple[Block, int]:
        block, offset = self.parcel.layout.places[number]
        return self.blocks[block], offset

    def globals_at(self, number: int) -> dict[str, Any]:
        found = self.namespaces[number]
        return found if isinstance(found, dict) else vars(found)

    def module_at(self, number: int) -> Any:
        return self.namespaces[number]

    def persistent_load(self, number: int) -> Any:
        return self.known[number]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda: self) if found is the_unpacker else found


def the_unpacker() -> None:
    """This name stands for the Unpacker that is reading it."""
