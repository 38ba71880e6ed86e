"""This module describes the values that a forward pass keeps for its backward pass."""

import math
import re
from dataclasses import dataclass, field

from kernelext.model.source import FromSource, Origin
from kernelext.model.stage import Stage


@dataclass(frozen=True)
class Saved(FromSource):
    name: str  # an input's label, or the variable in the stage's text
    op: str  # "input" for what is in memory anyway
    shape: tuple[int | str, ...]
    dtype: str
    origins: tuple[Origin, ...] = field(repr=False)

    @property
    def nbytes(self) -> int | None:
        """Return the size, or None if a length is symbolic or the dtype (a key's) has no width."""
        bits = re.search(r"\d+", "8" if self.dtype == "bool" else self.dtype)
        sizes = [size for size in self.shape if isinstance(size, int)]
        if not bits or len(sizes) < len(self.shape):
            return None
        return math.ceil(math.prod(sizes) * int(bits[0]) / 8)


@dataclass(frozen=True, repr=False)
class SavedStage(Stage):
    values: tuple[Saved, ...] = ()
