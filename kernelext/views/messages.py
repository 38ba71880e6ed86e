"""This module has the messages that several widgets share, and encodes any message as JSON.

Each widget's own are in the `messages.py` of its folder. After a change to any of them, run
`python scripts/generate_messages.py`, which writes their TypeScript types.
"""

import gzip
import json
from typing import Any

from msgspec import UNSET, Struct, UnsetType, to_builtins
from msgspec.structs import asdict

from kernelext.model import Finding, Links, Node, Origin


class Reply(Struct):
    """A Reply reports a step of a request's work, or its end. The answer is in a binary buffer."""

    id: str
    step: str | UnsetType = UNSET
    done: bool | UnsetType = UNSET
    error: str | UnsetType = UNSET
    findings: tuple[Finding, ...] | UnsetType = UNSET  # of the target that was asked about


class Source(Struct):
    label: str
    lines: tuple[tuple[int, str], ...]
    spans: list[str]  # each line's syntax highlighting, as highlight.py describes it
    colours: list[str | None]
    package: str


class Listing(Struct):
    name: str
    language: str
    text: str
    links: Links
    spans: list[str]
    folds: list[tuple[int, int]]  # the first and last line of each run of boilerplate


def pack(message: object) -> bytes:
    """Return a message as gzipped JSON. Compiler output shrinks about tenfold."""
    # msgspec's encoder has no hook for dataclasses, and refuses NumPy's floats and lone surrogates.
    text = json.dumps(message, separators=(",", ":"), check_circular=False, default=_encodable)
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)


def _encodable(value: Any) -> Any:
    """Return an Origin as its id, and a Node without its empty fields, to keep a graph small."""
    if isinstance(value, Origin):
        return value.id
    if isinstance(value, Node):
        fields = {**vars(value), "runs": value.runs != 1 and value.runs}
        return {name: field for name, field in fields.items() if field or name == "id"}
    if isinstance(value, Struct):
        return {name: field for name, field in asdict(value).items() if field is not UNSET}
    return to_builtins(value)
