"""These modules save a trace as one HTML page, or as JSON that loads with neither framework."""

import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from kernelext.model import Trace
from kernelext.saving import reading, schema, writing
from kernelext.support.errors import UsageError
from kernelext.support.garbage import uncollected

LIMIT = 200_000_000  # bytes: loading takes over ten times a file's size in memory


def save(trace: Trace, path: str | os.PathLike[str], page: Callable[[Trace, str], str]) -> None:
    """Write a trace atomically. For an .html file, `page(trace, title)` makes the text."""
    file = _path(path)
    suffix = file.suffix.lower()
    if suffix == ".json":
        data = writing.trace_json(trace).encode()
    elif suffix == ".html":
        data = page(trace, file.stem).encode(errors="backslashreplace")
    else:
        raise UsageError(f"Can't save {path}: the name must end in .json or .html.")
    if len(data) > LIMIT:
        raise UsageError(f"Can't save {path}: it would be {_too_large(len(data))}.")
    try:
        _write(file, data)
    except FileNotFoundError:
        raise UsageError(f"Can't save {path}: there is no folder {file.parent}.") from None
    except OSError as error:
        raise UsageError(f"Can't save {path}: {error.strerror or error}.") from None


@uncollected()
def load(path: str | os.PathLike[str]) -> Trace:
    """Open a trace that `Trace.save` wrote as JSON. It needs no framework, and runs no code."""
    file = _path(path)
    try:
        if (size := file.stat().st_size) > LIMIT:
            raise ValueError(f"it is {_too_large(size)}")
        return reading.trace_of(_records(_parse(file.read_bytes())))
    except OSError as error:
        cause = error.strerror or str(error)
    except msgspec.ValidationError as error:
        cause = f"it is damaged: {error}"
    except ValueError as error:
        cause = str(error)
    raise UsageError(f"Can't load {path}: {cause}.")


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a file's path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for "~x.json"


def _write(path: Path, data: bytes) -> None:
    """Write a file whole or not at all."""
    path = Path(os.path.realpath(path))  # a link stays a link
    # `tempfile` isn't used, because only their owner can read its files.
    draft = path.with_name(f".kernelext-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _too_large(size: int) -> str:
    return f"{size / 1e6:,.1f} MB, and the limit is {LIMIT / 1e6:,.0f} MB"


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        start = error.doc.lstrip()[:1]
        where = f"line {error.lineno:,}, column {error.colno:,}"
        causes = {
            "": "it is empty",
            "<": "it is an HTML page. Open it in a browser; only a trace saved as .json loads",
            "{": f"it is truncated or damaged: its JSON breaks off at {where}",
        }
        raise ValueError(causes.get(start, "it is not a kernelext trace: it isn't JSON")) from None
    except (UnicodeDecodeError, RecursionError):
        raise ValueError("it is not a kernelext trace: it isn't readable as JSON") from None


def _records(document: Any) -> Any:
    if isinstance(document, dict) and "nbformat" in document:
        raise ValueError("it is a notebook, not a kernelext trace. Write one with Trace.save")
    if not isinstance(document, dict) or document.get("format") != schema.FORMAT:
        raise ValueError("it is JSON, but not a kernelext trace. Write one with Trace.save")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"it is damaged: expected a format version, got {version!r:.40}")
    if version > schema.VERSION:
        raise ValueError(
            f"it is in a newer format, version {version}, and this kernelext reads up to version "
            f"{schema.VERSION}. Upgrade kernelext"
        )
    return schema.validate(document)
