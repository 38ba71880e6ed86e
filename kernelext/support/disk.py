"""This module keeps results in a bounded folder, which several notebooks may use at once."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 256 * 2**20  # in each folder
_BUILT, _SCRATCH = re.compile("[0-9a-f]{32}"), "building-"
_ABANDONED = 600  # seconds, after which an entry's maker is taken to have been killed


class Foreign(PermissionError):
    """The folder is another user's. What is found in a cache is run, so it can't be trusted."""


def location(name: str) -> Path:
    named = os.environ.get("KERNELEXT_CACHE") or platformdirs.user_cache_dir("kernelext")
    return Path(named, name).expanduser().absolute()


def place(root: Path, key: str) -> Path:
    """Return where an entry is, or would be. Only this user can have written there."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (status := root.stat()).st_uid != os.geteuid():
        raise Foreign(errno.EACCES, "It is another user's")
    if status.st_mode & 0o077:
        root.chmod(0o700)
    return root / hashlib.sha256(key.encode()).hexdigest()[:32]


def entry(
    root: Path, key: str, make: Callable[[Path], object], *files: str, least: int = 0
) -> Path:
    """Return the folder that holds these files, calling `make` to fill it if need be.

    Each entry counts as at least `least` bytes, which bounds their number.
    """
    built = place(root, key)
    with contextlib.suppress(FileNotFoundError):  # another notebook may prune it at any time
        os.utime(built)
        if all((built / name).exists() for name in files):
            return built
        shutil.rmtree(built)  # a disk cleaner has been here
    with tempfile.TemporaryDirectory("", _SCRATCH, root, ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "build")
        folder.mkdir()
        make(folder)
        try:
            folder.rename(built)
        except OSError:
            if not built.exists():  # else another notebook has just made the same
                raise
    _prune(root, MOST_BYTES, built, least)
    return built


def clear(root: Path) -> None:
    _prune(root, 0)


def _prune(root: Path, room: int, kept: Path | None = None, least: int = 0) -> None:
    """Delete the least recently used entries, but not one that another notebook is making."""
    found = []
    for folder in root.glob("*/"):
        with contextlib.suppress(FileNotFoundError):  # another notebook is pruning too
            used = folder.stat().st_mtime
            if _BUILT.fullmatch(folder.name):
                size = sum(path.stat().st_size for path in folder.rglob("*"))
                found.append((used, max(size, least), folder))
            elif folder.name.startswith(_SCRATCH) and time.time() - used > _ABANDONED:
                shutil.rmtree(folder)
    for _, size, folder in sorted(found, reverse=True):
        room -= size
        if room < 0 and folder != kept:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
