"""This module cuts bytes into pieces that are named by their content, and stores such pieces."""

import collections
import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

PIECE = 4 * 2**20
MESSAGE = 32 * 2**20  # the controller copies each message, so none is much larger than this
LEAST_KEPT = 2**30

Digests = tuple[bytes, ...]
Pieces = dict[bytes, Any]  # each is bytes, or a view of an array's memory


def digest(piece: Any) -> bytes:
    return hashlib.sha256(piece).digest()[:20]


def cut(data: Any, into: Pieces) -> Digests:
    """Add the pieces of a flat buffer to `into`, without copying them, and return their names."""
    view = memoryview(data)
    parts = [view[at : at + PIECE] for at in range(0, len(view), PIECE)]
    if len(parts) > 2:
        with ThreadPoolExecutor(4) as threads:
            names = tuple(threads.map(digest, parts))
    else:
        names = tuple(map(digest, parts))
    into.update(zip(names, parts, strict=True))
    return names


def batches(names: Iterable[bytes], pieces: Pieces) -> list[list[bytes]]:
    """Group these pieces into messages. There is always at least one."""
    groups: list[list[bytes]] = [[]]
    size = 0
    for name in names:
        if size >= MESSAGE:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += len(pieces[name])
    return groups


def joined(names: list[bytes], pieces: Pieces) -> tuple[list[tuple[bytes, int]], bytes]:
    """Return a message's table of contents, and its payload."""
    return [(name, len(pieces[name])) for name in names], b"".join(pieces[name] for name in names)


def split(contents: list[tuple[bytes, int]], payload: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    for name, size in contents:
        yield name, payload[at : at + size]
        at += size


class Store:
    """A Store keeps an engine's most recently used pieces, whichever notebook sent them."""

    def __init__(self) -> None:
        self.pieces: collections.OrderedDict[bytes, bytes] = collections.OrderedDict()
        self.nbytes = 0
        self.most = psutil.virtual_memory().total // 4
        self._wanted = LEAST_KEPT

    def make_room_for(self, nbytes: int) -> None:
        """Grow to hold two cells of this size, so that a small model doesn't fill a large host."""
        self._wanted = max(self._wanted, 2 * nbytes)

    def take(self, names: Iterable[bytes]) -> Pieces:
        """Return those of these pieces that are here."""
        found = {name: self.pieces[name] for name in names if name in self.pieces}
        for name in found:
            self.pieces.move_to_end(name)
        return found

    def add(self, name: bytes, piece: bytes) -> None:
        self.nbytes += len(piece) - len(self.pieces.pop(name, b""))
        self.pieces[name] = piece
        while self.pieces and self.nbytes > min(self._wanted, self.most):
            self.nbytes -= len(self.pieces.popitem(last=False)[1])

    def clear(self) -> None:
        self.pieces.clear()
        self.nbytes, self._wanted = 0, LEAST_KEPT
