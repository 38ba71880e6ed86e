"""This module tells the user's own code from that of Python and of installed packages."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Say whether this is a cell or a file of the user's own, and not an installed package's."""
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<string>", "<eval_with_key>", "<decorator"))
    packages = [sys.modules.get(name) for name in ("kernelext", "torch", "jax")]
    roots = [sysconfig.get_path("stdlib")]
    roots += [str(Path(p.__file__).parent) for p in packages if p and p.__file__]
    return not (_LIBRARY.search(filename) or filename.startswith(tuple(r + os.sep for r in roots)))


def is_users_module(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return name != "builtins"
    filename = vars(module).get("__file__")
    return isinstance(filename, str) and is_users(filename)
