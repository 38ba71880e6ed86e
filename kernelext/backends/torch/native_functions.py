"""This module reads PyTorch's table of operators, native_functions.yaml, and imports no torch."""

import functools
import importlib.util
import re
from pathlib import Path

_DISPATCH = re.compile(r"^    ([A-Z][\w, ]*):", re.MULTILINE)
_DELEGATE = re.compile(r"^  structured_delegate: (\S+)", re.MULTILINE)


def folder() -> Path:
    spec = importlib.util.find_spec("torchgen")
    assert spec and spec.origin, "torch is installed"
    return Path(spec.origin).parent / "packaged" / "ATen" / "native"


@functools.cache
def entries() -> dict[str, str]:
    """Return each entry, unparsed, by a name such as "add.Tensor". Parsing all takes seconds."""
    parts = (folder() / "native_functions.yaml").read_text("utf-8").split("\n- func: ")[1:]
    return {entry.partition("(")[0]: f"- func: {entry}" for entry in parts}


def dispatch_keys(name: str) -> set[str]:
    """Return the keys, such as "MPS", for which some build has a kernel of this operator."""
    entry = entries().get(name, "")
    keys = {key.strip() for line in _DISPATCH.findall(entry) for key in line.split(",")}
    if "ufunc_inner_loop:" in entry:  # the CPU's and CUDA's kernels are generated from this
        keys |= {"CPU", "CUDA"}
    return keys.union(*map(dispatch_keys, _DELEGATE.findall(entry)))


@functools.cache
def composites_with_kernel(key: str) -> list[str]:
    """List the operators that are made of others, except on the device with this key."""
    both = (name for name, entry in entries().items() if "CompositeImplicitAutograd" in entry)
    return [name for name in both if {key, "CompositeImplicitAutograd"} <= dispatch_keys(name)]
