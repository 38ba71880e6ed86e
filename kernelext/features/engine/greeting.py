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
        # Only modules count, and not what an editor leaves, such as `.ipynb_checkpoints/a.py`.
        paths = sorted(path.relative_to(folder).parts for path in folder.rglob("*.py"))
        modules = (parts for parts in paths if "".join(parts)[:-3].isidentifier())
        text = "".join(folder.joinpath(*parts).read_text("utf-8") for parts in modules)
        checksum = hashlib.sha256(text.encode()).hexdigest()
        found = re.search(r'(?m)^__version__ = "(.*)"', text)
        version = found.group(1) if found else "of an unknown version"
        # After an upgrade, a process that hasn't restarted still runs the old release.
        version = getattr(sys.modules.get("kernelext"), "__version__", version)
    return {
        "host": os.environ.get("KERNELEXT_HOST") or socket.gethostname(),
        "python": ".".join(map(str, sys.version_info[:2])),
        "kernelext": version,
        "checksum": checksum,
        "cloudpickle": importlib.util.find_spec("cloudpickle") is not None,
    }
