"""This module keeps the emulator's builds on disk. It can't work without that."""

from collections.abc import Callable
from pathlib import Path

from kernelext.support import disk
from kernelext.support.errors import Unavailable


def location() -> Path:
    return disk.location("metal")


def entry(root: Path, key: str, make: Callable[[Path], None], *files: str) -> Path:
    """Return the folder that holds these files, calling `make` to build them if need be."""
    try:
        return disk.entry(root, key, make, *files)
    except disk.Foreign:
        raise Unavailable(
            f"The Metal emulator's cache, {root}, is another user's. "
            "Name a folder of your own in $KERNELEXT_CACHE."
        ) from None
    except OSError as error:
        raise Unavailable(
            f"The Metal emulator can't build in {root}: {error.strerror}. "
            "Make room there, or name another folder in $KERNELEXT_CACHE."
        ) from None
