"""Keeps builds on disk, where several notebooks may use them at once."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from kernelext.errors import Unavailable

MOST_BYTES = 256 * 2**20


def location() -> Path:
    named = os.environ.get("KERNELEXT_CACHE") or platformdirs.user_cache_dir("kernelext")
    return Path(named, "metal").expanduser().absolute()


def entry(root: Path, key: str, make: Callable[[Path], None], *files: str) -> Path:
    """The folder in which `make` has put those files, now or earlier."""
    built = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if built.exists():
            if all((built / name).exists() for name in files):
                os.utime(built)
                return built
            shutil.rmtree(built)  # a disk cleaner has been here
        with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch, "build")
            folder.mkdir()
            make(folder)
            try:
                folder.rename(built)
            except OSError:
                if not built.exists():  # else another notebook has just built the same
                    raise
        _prune(root, built)
    except OSError as error:
        raise Unavailable(
            f"The Metal emulator can't build in {root}: {error.strerror}. "
            "Make room there, or name another folder in $KERNELEXT_CACHE."
        ) from None
    return built


def _prune(root: Path, kept: Path) -> None:
    """The least recently used go first."""
    room = MOST_BYTES
    with contextlib.suppress(FileNotFoundError):  # another notebook is pruning too
        for folder in sorted(root.glob("*/"), key=lambda path: -path.stat().st_mtime):
            room -= sum(path.stat().st_size for path in folder.rglob("*"))
            if room < 0 and folder != kept:
                shutil.rmtree(folder)
