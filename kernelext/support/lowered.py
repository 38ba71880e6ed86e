"""This module keeps lowered programs on disk, so that a restarted notebook needn't wait."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import pickle
import platform
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from kernelext.support import disk

T = TypeVar("T")

SWITCH = "KERNELEXT_KEEP_LOWERED"
_FILE, _LEAST = "program", 128 * 2**10  # so the folder has at most 2,048 entries
_SETTING = re.compile(r"(?!.*_DIR$)((PY)?TORCH|TRITON|ATEN_|ONEDNN_|XLA_|JAX_|CXX$)")
_PACKAGES = ("torch", "triton", "sympy", "jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt")
# An installed release may be edited in place, and its number then stays.
_SOURCES = {"kernelext": [""], "torch": ["_inductor", "_functorch", "_decomp"]}
_warned: set[Path] = set()


def location() -> Path:
    return disk.location("lowered")


def get(
    request: bytes,
    environment: Mapping[str, str],
    lower: Callable[[], T],
    is_lasting: Callable[[T], bool] = lambda _: True,
) -> T:
    """Return what `lower` gives for a request, in a process that has this environment.

    A result that isn't lasting, such as a compiler's failure, is not kept.
    """
    if os.environ.get(SWITCH) == "0":
        return lower()
    settings = sorted(pair for pair in environment.items() if _SETTING.match(pair[0]))
    root, key = location(), repr((hashlib.sha256(request).hexdigest(), settings, _installation()))
    try:
        found = _read(disk.place(root, key))
    except OSError as error:
        _warn(root, error)
        return lower()
    if found is not None:
        return pickle.loads(found)
    result = lower()
    if is_lasting(result):
        packed = zlib.compress(pickle.dumps(result), 1)
        try:
            disk.entry(root, key, lambda at: (at / _FILE).write_bytes(packed), _FILE, least=_LEAST)
        except OSError as error:
            _warn(root, error)
    return result


def _read(entry: Path) -> bytes | None:
    """Return an entry's pickle, or None if it is missing. A damaged one is deleted."""
    try:
        found = zlib.decompress((entry / _FILE).read_bytes())  # which verifies a checksum
    except FileNotFoundError:
        return None
    except zlib.error:
        shutil.rmtree(entry, ignore_errors=True)  # another notebook may have found it too
        return None
    with contextlib.suppress(OSError):  # this only marks it as used, so a read-only one serves
        os.utime(entry)
    return found


def _warn(root: Path, error: OSError) -> None:
    if root not in _warned:
        _warned.add(root)
        print(
            f"kernelext can't keep lowered programs in {root}. {error.strerror}. Nothing is lost, "
            "but they are lowered again after a restart. $KERNELEXT_CACHE names another folder.",
            file=sys.stderr,
        )


@functools.cache
def _installation() -> str:
    """Identify all the software and hardware that could change what a compiler generates."""
    features = np.show_config(mode="dicts")["SIMD Extensions"]  # those of this processor
    found: list[object] = [sys.version, platform.platform(), features]
    for name in _PACKAGES:
        versions = (each.version for each in importlib.metadata.distributions(name=name))
        found.append(next(versions, None))
    for name, folders in _SOURCES.items():
        spec = importlib.util.find_spec(name)
        roots = (
            [Path(spec.origin).parent / each for each in folders] if spec and spec.origin else []
        )
        files = sorted(file for root in roots for file in root.rglob("*.py"))
        found += [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    return hashlib.sha256(repr(found).encode()).hexdigest()
