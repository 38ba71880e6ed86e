"""This module finds the file behind a stretch of memory, as behind `from_pretrained`'s weights.

While such memory equals its file, the file is a copy of it that costs no time or memory to make.
"""

import bisect
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAPS = Path("/proc/self/maps")  # only Linux has it
LEAST = 2**16  # bytes. Less is copied sooner than it is looked up.


class _Mapping(NamedTuple):
    start: int
    stop: int
    offset: int  # in the file
    path: str  # or a word in brackets, as for the heap


class MappedFiles:
    def __init__(self) -> None:
        self._mappings: list[_Mapping] = []
        self._opened: dict[Path, np.ndarray] = {}
        for line in os.fsdecode(_MAPS.read_bytes()).split("\n") if _MAPS.exists() else ():
            match line.split(maxsplit=5):
                # A write to a shared mapping would change the file too.
                case [addresses, "rw-p" | "r--p", offset, _, _, path]:
                    start, stop = (int(each, 16) for each in addresses.split("-"))
                    self._mappings.append(_Mapping(start, stop, int(offset, 16), path))

    def behind(self, address: int, nbytes: int) -> np.ndarray | None:
        """Return the file's bytes for this memory. They differ from it if it has been written."""
        at = bisect.bisect(self._mappings, address, key=lambda each: each.start) - 1
        if at < 0 or address + nbytes > (found := self._mappings[at]).stop:
            return None
        path, first = Path(found.path), found.offset + address - found.start
        is_there = path.is_absolute() and os.access(path, os.R_OK) and path.is_file()
        if not is_there or path.stat().st_size < first + nbytes:
            return None
        if path not in self._opened:
            self._opened[path] = np.memmap(path, mode="c")
        return self._opened[path][first : first + nbytes]
