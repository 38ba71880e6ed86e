"""This module describes what a compiled Triton kernel's loads, stores and products became."""

from dataclasses import dataclass

from kernelext.model.source import FromSource, Origin
from kernelext.support import slots


@dataclass(frozen=True)
class Access(FromSource):
    """An Access is one load, store or atomic. Whatever can't be known about it is None."""

    line: int | None  # of the kernel's `text`
    kind: str  # "load", "store" or "atomic"
    buffer: str | None  # the kernel's argument that it points into
    width: int | None  # the bytes that one instruction moves for one thread
    coalesced: bool | None
    reason: str  # a sentence on why it is coalesced, isn't, or can't be judged
    efficiency: float | None = None  # the fewest sectors that could hold it, over those it takes
    via: str | None = None  # "async copy" or "TMA", if it doesn't pass through registers
    origins: tuple[Origin, ...] = ()

    @property
    def source_line(self) -> int | None:
        """Return the line that the user wrote, in whichever cell or file that is."""
        return next((origin.places[-1].line for origin in self.origins if origin.places), None)


class Accesses(tuple[Access, ...]):
    """These are a kernel's accesses in the order of its lines. They print as a table."""

    def __repr__(self) -> str:
        return str(slots.views().load("configs:accesses_text")(self))

    def _repr_html_(self) -> str:
        return str(slots.views().load("configs:accesses_html")(self))


@dataclass(frozen=True)
class Product:
    """A Product is one `tl.dot`."""

    line: int | None  # of the kernel's `text`
    instruction: str | None  # the tensor cores' instruction, such as "wgmma", if it uses them
    reason: str | None = None  # why it doesn't
