"""`--on` does a magic's work on an ipyparallel engine. `notebook` asks, and `server` answers."""

import importlib
from typing import Any

from kernelext.cell.framework import is_installed
from kernelext.support.errors import Unavailable


def load() -> Any:
    """Return the module `notebook`, which needs the packages of an extra."""
    if missing := [name for name in ("ipyparallel", "cloudpickle") if not is_installed(name)]:
        raise Unavailable(
            f"--on needs {' and '.join(missing)} in this kernel. "
            'Get what it needs with: %pip install "kernelext[engine]"'
        )
    return importlib.import_module("kernelext.features.engine.notebook")
