"""This module finds the instructions in PTX or AMDGCN that reach memory or use tensor cores."""

import collections
import re
from collections.abc import Iterator

from kernelext.backends.torch.triton import locations
from kernelext.backends.torch.triton.ttgir import Position

_KINDS = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_PTX = re.compile(r"(ld|st|atom|red)(?=\S*\.global)(?:\S*\.v(\d))?\S*\.b?[bfsu](\d+)(x2)?\s")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)")
_AMD = re.compile(r"(?:global|buffer|flat)_(load|store|atomic)_(\w+)")
_TENSOR = re.compile(
    r"wgmma(?=\.mma_async)|tcgen05(?=\.mma)|mma(?=\.s)|(?<=v_)(?:mfma|smfmac|wmma)"
)


class Instructions:
    """These are a kernel's instructions, by the position in its source that made them."""

    def __init__(self, assembly: str) -> None:
        self._widths: dict[tuple[str, Position], set[int]] = collections.defaultdict(set)
        self.tensor: dict[Position, str] = {}  # the name of the tensor cores' instruction
        for text, position in _positioned(assembly):
            if moved := _moved(text):
                self._widths[moved[0], position].add(moved[1])
            elif name := _TENSOR.match(text, 2 * text.startswith("v_")):
                self.tensor[position] = name[0]

    def width(self, kind: str, position: Position) -> int | None:
        """Return the bytes of the widest instruction that an access became."""
        if exact := self._widths.get((kind, position)):
            return max(exact)
        # The assembly may have forgotten who called an inlined function.
        alike = (w for (k, at), w in self._widths.items() if k == kind and at[:1] == position[:1])
        widths = set().union(*alike)
        return widths.pop() if len(widths) == 1 else None


def _positioned(assembly: str) -> Iterator[tuple[str, Position]]:
    known: dict[str, Position] = {}
    position: Position = ()
    for line, directive in locations.directives(assembly):
        if directive:
            # Older Tritons spell out the callers in a comment, and newer ones name their `.loc`.
            spelled = re.findall(r":(\d+):(\d+)", line.partition("@[")[2])
            callers = tuple((int(a), int(b)) for a, b in spelled) or known.get(directive[2], ())
            _, number, column = map(int, directive[1].split())
            position = known[directive[1]] = ((number, column), *callers)
        else:
            yield re.sub(r"^\s*(@\S+\s+)?", "", line), position


def _moved(text: str) -> tuple[str, int] | None:
    """Return an instruction's kind and bytes, if it reaches global memory."""
    if ptx := _PTX.match(text):
        return _KINDS[ptx[1]], int(ptx[2] or 1) * int(ptx[3]) // 8 * (2 if ptx[4] else 1)
    if copy := _COPY.match(text):
        return "load", int(copy[1], 0)
    if not (amd := _AMD.match(text)):
        return None
    kind, rest = amd.groups()
    if kind == "atomic":
        return kind, 8 if rest.endswith(("64", "x2")) else 4
    if words := re.search(r"dword(?:x(\d))?", rest):
        return kind, 4 * int(words[1] or 1)
    bits = re.search(r"[biu](8|16|32|64|96|128)\b", rest)
    return kind, int(bits[1]) // 8 if bits else 1 if "byte" in rest else 2
