"""This module writes a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path


def write(path: Path, data: bytes) -> None:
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
