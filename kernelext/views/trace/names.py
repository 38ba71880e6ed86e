"""This module gives a kernel a short name, made of what it does and where."""

import collections
import re
from collections.abc import Iterable, Sequence

from kernelext.analysis.diff.written import is_written
from kernelext.model import Kernel
from kernelext.model.source import CELL_NAME, in_words

_MOST_WORDS, _MOST_LETTERS, _MOST_LINES = 3, 30, 3
_PRODUCT = re.compile(r"^(\w*mm|dot.*|linear)$|matmul|einsum|conv(?!ert)|attention")
# These compute nothing, so they name a kernel only if it has no others.
_MOVES = re.compile(
    r"(unsafe_)?view.*|reshape|flatten|permute|t|transpose|expand.*|(un)?squeeze|contiguous|to"
    r"|broadcast.*|convert.*|bitcast|p?jit|custom_.*|stop_gradient|detach|(layout )?copy|clone"
)
# Nearly every kernel has some of these, so they come last.
_COMMON = re.compile(
    r"add(_any)?|sub|mul|(true)?div|neg|(integer_)?pow|[lg][te]|eq|ne|and|or|not|max|min|where"
    r"|select_n|getitem|slice|arange|iota|full|diff|shift.*|xor"
)
_NOISE = re.compile(r"^(aten|prims)\.|\..*|^i(?=add$|sub$|mul$|truediv$)|scaled_dot_product_")


def short_name(kernel: Kernel) -> str:
    """Return words such as "layer_norm + add in h[*].ln_1"."""
    (module,) = modules([kernel])
    place = f" in {module}" if module else f" at {source(kernel)}" * bool(kernel.frame)
    return what(kernel) + place + " (backward)" * kernel.backward


def what(kernel: Kernel) -> str:
    """Name a generated kernel as the model names its operations, and a call as the library does."""
    if is_written(kernel) or kernel.ops == ("pallas_call",):
        return kernel.name
    if kernel.work and kernel.work.exchange and kernel.language == "library":
        return kernel.work.exchange.collective
    own = _telling(map(_word, kernel.ops))
    # A copy has the origins of the operation that it serves, and does none of that one's work.
    is_own = kernel.language == "library" or (own and all(map(_MOVES.fullmatch, own)))
    words = own if is_own else _telling(_written(kernel, own)) or own
    words = [word.removesuffix("_backward") if kernel.backward else word for word in words]
    shown = words[: _MOST_WORDS + (len(words) == _MOST_WORDS + 1)]
    while shown[1:] and len(" + ".join(shown)) > _MOST_LETTERS:
        shown.pop()
    more = [f"{len(words) - len(shown)} more"] * (shown != words)
    return " + ".join(shown + more) or kernel.name


def modules(kernels: Sequence[Kernel]) -> list[str]:
    """Return each kernel's module, without as much of its path as tells none of them apart."""
    paths = {kernel.module: kernel.module.split(".") for kernel in kernels}
    short = {}
    for module, parts in paths.items():
        layer = next((at for at, part in enumerate(parts) if re.search(r"\[|_[\d*]+$", part)), None)
        start = max(0, len(parts) - 2) if layer is None else layer
        others = [other for other in paths.values() if other is not parts]
        while start and any(other[start - len(parts) :] == parts[start:] for other in others):
            start -= 1
        short[module] = ".".join(parts[start:])
    return [short[kernel.module] for kernel in kernels]


def source(kernel: Kernel) -> str:
    """Return words such as "lines 2, 3" for the cell, or "modeling_gpt2.py, line 312"."""
    if not (frame := kernel.frame):
        return ""
    if frame[0] == CELL_NAME and 1 < len(kernel.lines) <= _MOST_LINES:
        return f"lines {', '.join(map(str, kernel.lines))}"
    return in_words(frame)


def _written(kernel: Kernel, own: list[str]) -> list[str]:
    """Return its operations of the first stage. Those with the most lines of code come first."""
    lines = collections.Counter(op for each in kernel.links.values() for op in {o.op for o in each})
    ops = sorted(dict.fromkeys(origin.op for origin in kernel.origins), key=lambda op: -lines[op])
    words = [word for word in map(_word, ops) if word and not _MOVES.fullmatch(word)]
    if any(map(_PRODUCT.search, own)):  # with no arithmetic, it only lays out an operand
        return ["copy"] if kernel.flops == 0 else words
    # A library does the product. What is left here is its bias, or the gradient of that.
    rest = "sum" if kernel.backward else "add"
    words = [rest * (rest in own) if _PRODUCT.search(word) else word for word in words]
    return words if any(word != rest for word in words) else []


def _word(op: str) -> str:
    return _NOISE.sub("", op).replace("$", " ").strip("_")


def _telling(words: Iterable[str]) -> list[str]:
    distinct = [word for word in dict.fromkeys(words) if word]
    working = [word for word in distinct if not _MOVES.fullmatch(word)] or distinct
    return sorted(working, key=lambda w: (not _PRODUCT.search(w), bool(_COMMON.fullmatch(w))))
