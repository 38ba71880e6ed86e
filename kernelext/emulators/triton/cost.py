"""This module estimates how long a Triton kernel takes to interpret, from its text alone."""

import ast
import math
import re

from kernelext.emulators.triton import blocks
from kernelext.model import Kernel

# The seconds for a launch, an addition and each of its elements were fitted on one x86 core.
_LAUNCH, _OPERATION, _ELEMENT = 5e-3, 3e-5, 4e-10

# Each call costs this many additions' time in Python, and this many passes over its elements.
_CALLS = {
    r"load|store": (3, 12),
    r"atomic_\w+": (5, 60),
    r"rand|randint64|rand_eager_kernel": (130, 150),
    r"randn": (150, 200),
    r"randn?4x": (170, 60),
    r"bucketize_binary_search": (150, 400),
    r"exclusive_scan_\w+": (60, 0),
    r"welford_(reduce|combine)|online_softmax_combine\w*": (12, 25),
    r"pow|fmod|erf\w*|lgamma|[jy][01]|cyl_\w+": (1, 20),
    r"div_floor_integer|remainder_integer": (10, 30),
    r"where|maximum|minimum|fma": (3, 4),
    r"broadcast_to|full|float|constexpr|program_id": (1, 0),
}
# These calls spend their time in Python once for each halving of the block.
_TREES = {
    r"sum|any|prod|reduce|xor_sum": (2, 3),
    r"f?(max|min)2?(_strict)?|online_softmax_reduce\w*": (5, 12),
    r"welford|(max|min)_with_\w*index": (14, 30),
    r"associative_scan|cumsum|cumprod": (6, 15),
}
_SORT = (70, 100)  # for each step of the network


def seconds(kernel: Kernel, elements: int | None = None) -> float:
    """Estimate one launch. `elements`, the largest tensor's size, stands for unknown sizes."""
    functions = [node for node in ast.parse(kernel.text).body if isinstance(node, ast.FunctionDef)]
    if not blocks.can_grow(kernel.text):
        return _LAUNCH + _as_launched(kernel, functions, elements)
    lengths = _lengths(kernel.text, elements)
    names = {parameter.arg for parameter in functions[-1].args.args}
    free = {block: 1 for axis in lengths if (block := f"{axis.upper()}BLOCK") in names}
    numels = {f"{axis}numel": length for axis, length in lengths.items()}
    chosen = blocks.fixed(kernel.text) | blocks.enlarged(kernel.text, free, numels)
    sizes = {axis: chosen.get(f"{axis.upper()}BLOCK", 1) for axis in lengths}
    steps = {axis: math.ceil(lengths[axis] / sizes[axis]) for axis in lengths}
    has_loop = any(isinstance(node, ast.For) for node in functions[-1].body)
    turns = math.prod(n for axis, n in steps.items() if axis.startswith("r") and has_loop)
    each = _Program(sizes, turns).seconds(functions[-1].body)
    return _LAUNCH + each * math.prod(steps.values()) / max(turns, 1)


def _lengths(text: str, elements: int | None) -> dict[str, int]:
    """Return each axis's length. The text sets static ones, and has rounded hints for others."""
    hints = re.search(r"size_hints=(\{.*?\})", text)
    lengths = ast.literal_eval(hints[1]) if hints else {}
    static = {a: int(n) for a, n in re.findall(r"^    (\w+)numel = (\d+)$", text, re.MULTILINE)}
    unknown = [axis for axis in lengths if axis not in static]
    lengths |= static
    if unknown and elements is not None:
        scale = (elements / max(math.prod(lengths.values()), 1)) ** (1 / len(unknown))
        lengths |= {axis: math.ceil(lengths[axis] * scale) for axis in unknown}
    return lengths


def _as_launched(kernel: Kernel, functions: list[ast.FunctionDef], elements: int | None) -> float:
    """Estimate a kernel of unknown form: all of its text, for each block that it must touch."""
    programs = math.prod(kernel.launch.grid) if kernel.launch else None
    named = re.findall(r"\b(\w*BLOCK\w*)(?:': | ?: tl.constexpr = )(\d+)", kernel.text)
    # FlexAttention's sparse block is a part of its mask, and with no mask it is 2**30.
    sides = sorted({n: int(size) for n, size in reversed(named) if "SPARSE" not in n}.values())
    block = math.prod(sides[-2:]) if sides else 1024
    touched = max(kernel.bytes_read or 0, kernel.bytes_written or 0) // 4 or elements or 0
    nodes = [node for function in functions for line in function.body for node in ast.walk(line)]
    has_loop = any(isinstance(node, ast.For | ast.While) for node in nodes)
    steps = max(programs or 1, touched / block if has_loop or programs is None else 0)
    each = sum(_operation(node, block, block) for node in nodes)
    # Each program of a combined kernel takes one branch.
    return steps * each / max(len(re.findall(r"^    (?:el)?if pid", kernel.text, re.MULTILINE)), 1)


class _Program:
    """A _Program follows which axes each variable spans, as a value over few axes costs little."""

    def __init__(self, sizes: dict[str, int], turns: int) -> None:
        self._sizes, self._turns = sizes, turns
        self._axes = {f"{axis.upper()}BLOCK": {axis} for axis in sizes}
        self._reduced = {axis for axis in sizes if axis.startswith("r")}

    def seconds(self, body: list[ast.stmt]) -> float:
        total, side = 0.0, self._count(self._reduced)
        for statement in body:
            if isinstance(statement, ast.For):
                nested = any(isinstance(inner, ast.For) for inner in statement.body)
                total += self.seconds(statement.body) * (1 if nested else self._turns)
                continue
            nodes = list(ast.walk(statement))
            total += sum(_operation(node, self._count(self._spans(node)), side) for node in nodes)
            if isinstance(statement, ast.Assign):
                spans = self._spans(statement.value)
                if any(_weights(_TREES, node) and "scan" not in _name(node) for node in nodes):
                    spans -= self._reduced
                for target in ast.walk(statement.targets[0]):
                    if isinstance(target, ast.Name):
                        self._axes[target.id] = spans
        return total

    def _spans(self, node: ast.AST) -> set[str]:
        names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        return {axis for name in names for axis in self._axes.get(name, ())}

    def _count(self, axes: set[str]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)


def _operation(node: ast.AST, elements: int, side: int) -> float:
    """Estimate one operation. `side` is the block's length along the axis of a reduction."""
    if not isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript):
        return 0
    halvings = math.log2(side)
    if tree := _weights(_TREES, node):
        return tree[0] * (1 + halvings) * _OPERATION + tree[1] * elements * _ELEMENT
    if _name(node).startswith("sort"):
        repeats = halvings * (halvings + 1) / 2
        return repeats * (_SORT[0] * _OPERATION + _SORT[1] * elements * _ELEMENT)
    python, passes = _weights(_CALLS, node) or (1, 1)
    return python * _OPERATION + passes * elements * _ELEMENT


def _name(node: ast.AST) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


def _weights(table: dict[str, tuple[int, int]], node: ast.AST) -> tuple[int, int] | None:
    name = _name(node)
    return next((weights for names, weights in table.items() if re.fullmatch(names, name)), None)
