"""This module keeps builds on disk, where several notebooks may use them at once."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from kernelext.support.errors import Unavailable

MOST_BYTES = 256 * 2**20
_BUILT, _SCRATCH = re.compile("[0-9a-f]{32}"), "building-"
_ABANDONED = 600  # seconds, after which a build's process is taken to have been killed


def location() -> Path:
    named = os.environ.get("KERNELEXT_CACHE") or platformdirs.user_cache_dir("kernelext")
    return Path(named, "metal").expanduser().absolute()


def entry(root: Path, key: str, make: Callable[[Path], None], *files: str) -> Path:
    """Return the folder that holds these files, calling `make` to build them if need be."""
    built = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        _make_private(root)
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
                if not built.exists():  # else another notebook has just built the same
                    raise
        _prune(root, MOST_BYTES, built)
    except OSError as error:
        raise Unavailable(
            f"The Metal emulator can't build in {root}: {error.strerror}. "
            "Make room there, or name another folder in $KERNELEXT_CACHE."
        ) from None
    return built


def clear(root: Path) -> None:
    _prune(root, 0)


def _make_private(root: Path) -> None:
    """Let nobody else write to the cache, since what is found there is loaded and run."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (status := root.stat()).st_uid != os.geteuid():
        raise Unavailable(
            f"The Metal emulator's cache, {root}, is another user's. "
            "Name a folder of your own in $KERNELEXT_CACHE."
        )
    if status.st_mode & 0o077:
        root.chmod(0o700)


def _prune(root: Path, room: int, kept: Path | None = None) -> None:
    """Delete the least recently used builds, but not one that another notebook is making."""
    found = []
    for folder in root.glob("*/"):
        with contextlib.suppress(FileNotFoundError):  # another notebook is pruning too
            used = folder.stat().st_mtime
            if _BUILT.fullmatch(folder.name):
                found.append((used, sum(path.stat().st_size for path in folder.rglob("*")), folder))
            elif folder.name.startswith(_SCRATCH) and time.time() - used > _ABANDONED:
                shutil.rmtree(folder)
    for _, size, folder in sorted(found, reverse=True):
        room -= size
        if room < 0 and folder != kept:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
