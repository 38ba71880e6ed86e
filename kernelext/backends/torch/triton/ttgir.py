"""This module parses Triton's GPU IR into operations, and reads their types and layouts.

Triton's own bindings give no access to a constant's value or a layout, so the text is read.
"""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelext.backends.torch.triton import locations

# The line and column of a call in the source, and then those of each call that it was inlined into.
Position = tuple[tuple[int, int], ...]
Bits = set[tuple[int, int]]  # some of the bits of a tensor's indices, as (dimension, bit)

VALUE = r"%[\w.$-]+(?:#\d+)?"
_OPERATION = re.compile(r'(?:(%[^=]*?) = )?"?([\w.]+)"?(.*)')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(?:!tt\.ptr<[^>]*>|\w+)(?:, (#.*))?")


@dataclass(eq=False)
class Region:
    header: str  # the line that opens it
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    text: str  # what follows its name, up to its types
    types: str
    position: Position
    line: int | None  # of the kernel
    regions: list[Region] = field(default_factory=list)

    @functools.cached_property
    def operands(self) -> list[str]:
        return re.findall(VALUE, self.text)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each tensor type that it spells out."""
        found = re.findall(r"tensor<((?:\d+x)+)", self.types)
        return [tuple(map(int, each.split("x")[:-1])) for each in found]


class Module:
    def __init__(self, text: str, filename: str) -> None:
        self._aliases = dict(re.findall(r"^(#\w+) = (.*)$", text, re.MULTILINE))
        self._filename = filename
        self.body = Region("")
        inside = [self.body]
        for line in map(str.strip, text.splitlines()):
            if line and not line.startswith("#"):
                self._read(line, inside)

    def walk(self, region: Region | None = None) -> Iterator[Operation]:
        for operation in (region or self.body).operations:
            yield operation
            for each in operation.regions:
                yield from self.walk(each)

    def warp_bits(self, operation: Operation) -> Bits | None:
        """Return the bits of the index that vary within what one warp moves together.

        That is the run of neighbouring elements that each of its threads holds. It is None for
        a layout that isn't known here.
        """
        tensor = _TENSOR.search(operation.types)
        return self._bits(tensor[2] or "") if tensor else set()

    def _read(self, line: str, inside: list[Region]) -> None:
        plain = locations.MLIR_LOCATION.sub("", line)
        if line.startswith("}"):
            inside.pop()
        elif line.startswith("^"):  # a block, whose arguments nothing is known of
            names = re.findall(VALUE, plain)
            inside[-1].operations.append(Operation("block", names, "", "", (), None))
        elif not re.match(r"default \{|partition\d+\(", line):
            parts = _OPERATION.fullmatch(plain)
            assert parts, line
            # An attribute has a type of its own, and a loop has its types after its arguments.
            text, types = _split(parts[3])
            where = self._expanded("".join(locations.MLIR_LOCATION.findall(line)[-1:]))
            position = tuple((int(a), int(b)) for a, b in re.findall(r'":(\d+):(\d+)', where))
            at = locations.own_line(where, self._filename)
            operation = Operation(parts[2], _results(parts[1] or ""), text, types, position, at)
            inside[-1].operations.append(operation)
        if plain.endswith("{"):
            inside[-1].operations[-1].regions.append(region := Region(line))
            inside.append(region)

    def _expanded(self, text: str) -> str:
        return re.sub(r"#loc\d*", lambda alias: self._expanded(self._aliases[alias[0]]), text)

    def _bits(self, layout: str) -> Bits | None:
        if alias := re.match(r"#\w+(?![\w.])", layout):
            layout = self._aliases[alias[0]]

        def numbers(name: str) -> list[Any]:
            found = re.search(rf"\b{name} = (\[[][\d, ]*\])", layout)
            return ast.literal_eval(found[1]) if found else []

        if sliced := re.match(r"#ttg\.slice<\{dim = (\d+), parent = (.*)", layout):
            gone, parent = int(sliced[1]), self._bits(sliced[2])
            return parent and {(d - (d > gone), bit) for d, bit in parent if d != gone}
        if layout.startswith("#ttg.linear"):
            return _of_bases(numbers("register"), numbers("lane"))
        batch = [1] * (len(numbers("warpsPerCTA")) - 2)
        if layout.startswith("#ttg.blocked"):
            sizes = zip(numbers("sizePerThread"), numbers("threadsPerWarp"), strict=True)
            tile = [elements * threads for elements, threads in sizes]
        elif layout.startswith("#ttg.nvidia_mma"):
            tile = [*batch, 8, 8]  # eight rows, each of four threads that hold two elements
        elif layout.startswith("#ttg.amd_mfma") and numbers("instrShape"):
            tile = [*batch, *numbers("instrShape")[:2]]  # a wave moves it in consecutive requests
        else:
            return None
        return {(d, bit) for d, size in enumerate(tile) for bit in range(size.bit_length() - 1)}


def item_bytes(name: str) -> int:
    """Return the size of a type such as "bf16" or "f8E4M3FN"."""
    bits = re.search(r"\d+", name)
    assert bits, name
    return max(1, int(bits[0]) // 8)


def _of_bases(registers: list[list[int]], lanes: list[list[int]]) -> Bits | None:
    """Read a linear layout, which gives the index that each bit of a register or a lane adds."""
    run = []
    for at, basis in enumerate(registers):
        if (
            not any(basis)
            or basis != [size << at for size in registers[0]]
            or sum(basis) != 1 << at
        ):
            break
        run.append(basis)
    steps = [[(d, size) for d, size in enumerate(basis) if size] for basis in run + lanes]
    if any(len(step) > 1 or size & (size - 1) for step in steps for _, size in step):
        return None
    return {(d, size.bit_length() - 1) for step in steps for d, size in step}


def _results(text: str) -> list[str]:
    names = []
    for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", text):
        names += [f"{name}#{at}" for at in range(int(count))] if count else [name]
    return names


def _split(text: str) -> tuple[str, str]:
    """Split an operation at the first colon that is in no brackets."""
    depth = 0
    for mark in re.finditer(r"[({]|[)}]| : ", text):
        if mark[0] == " : " and not depth:
            return text[: mark.start()], text[mark.end() :]
        depth += (mark[0] in "({") - (mark[0] in ")}")
    return text, ""
