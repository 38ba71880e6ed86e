"""This module reads, from torch's headers, which IR nodes its lazy back end was built with."""

import functools
import re

from kernelext.features.op import installed
from kernelext.support.errors import Unavailable

_CLASS = re.compile(r"^class (?:TORCH_API )?(\w+) : public [\w:]+ \{$.*?^\};", re.M | re.S)
_BY_HAND = ("generated/LazyNonNativeIr.h", "ts_backend/ops/*.h")


def _headers(*patterns: str) -> dict[str, str]:
    root = installed.folder("torch") / "include"
    paths = [p for pattern in patterns for p in sorted(root.glob(f"torch/csrc/lazy/{pattern}"))]
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def _generated() -> set[str]:
    texts = _headers("generated/LazyIr.h").values()
    return {name.lower() for text in texts for name in re.findall(r"^class (\w+)", text, re.M)}


def are_installed() -> bool:
    return bool(_generated())


def is_generated(operator: str) -> bool:
    """Say whether an operator such as "aten.mul.Tensor" has a generated node, as `MulTensor`."""
    name = operator.removeprefix("aten.").removesuffix(".default")
    return re.sub(r"[._]", "", name).lower() in _generated()


@functools.cache
def special(kind: str) -> str | None:
    """Return the C++ class of a node with no schema behind it, such as "prim::Constant"."""
    symbols = dict(re.findall(r'(\w+)\(\s*"([\w:]+)"\)', "".join(_headers("core/*/*.h").values())))
    for path, text in _headers(*_BY_HAND).items():
        for match in _CLASS.finditer(text):
            own = re.search(r"ClassOpKind\(\) \{\s*return .*?([\w:]+)\)?;", match[0])
            if own and kind in (symbols.get(own[1]), own[1].removeprefix("at::")):
                return f"// {path}\n{match[0]}"
    if not are_installed():
        raise Unavailable("This build of PyTorch has no C++ headers to read that node from.")
    return None
