"""This module says what a Python process has. Its text is what a notebook first sends an engine.

So it must work on any Python 3, and without kernelext.
"""

import hashlib
import importlib
import importlib.util
import os
import re
import socket
import sys
from pathlib import Path


def describe() -> dict:
    importlib.invalidate_caches()
    spec = importlib.util.find_spec("kernelext")
    version = checksum = None
    if spec and spec.origin:
        folder = Path(spec.origin).parent
        texts = [path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))]
        checksum = hashlib.sha256("".join(texts).encode()).hexdigest()
        found = re.search(r'(?m)^__version__ = "(.*)"', "".join(texts))
        version = found.group(1) if found else "of an unknown version"
    return {
        "host": os.environ.get("KERNELEXT_HOST") or socket.gethostname(),
        "python": ".".join(map(str, sys.version_info[:2])),
        "kernelext": version,
        "checksum": checksum,
        "cloudpickle": importlib.util.find_spec("cloudpickle") is not None,
    }
