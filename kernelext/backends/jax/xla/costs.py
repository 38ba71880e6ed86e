"""This module counts the FLOPs and bytes of an instruction of optimized HLO, with all it fuses."""

import functools
import math
import re
from collections import Counter

from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module

_EACH = re.compile(
    "add|subtract|multiply|divide|remainder|negate|abs|maximum|minimum|clamp|sign|floor|ceil|round.*"
    "|power|r?sqrt|cbrt|exponential.*|log.*|a?(sin|cos|tan)[eh]?|cosine|atan2|erf"
)
_CONTRACTED = re.compile(r'lhs_contracting_dim\w*\W+([\d,"]*)')
_SCORES = re.compile(r"intermediate_tensor_shape.*?dimensions\W+([^\]]*)")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which operand is written
_PARTS = {"slice", "dynamic-slice", "gather"}  # these read as much as they give
_MOVES = {"bitcast", "reshape", "transpose", "copy", "convert", "reverse", "select", "compare"}
_INEXACT = ("float", "bfloat", "complex")
_UNKNOWN = {"custom-call", "fft", "cholesky", "triangular-solve"}


def _size(instruction: Instruction) -> int:
    return _elements(instruction.values[0].shape) if instruction.values else 0


@functools.lru_cache(maxsize=4096)
def _elements(shape: tuple[int | str, ...]) -> int:
    return math.prod(map(int, shape))


def traffic(module: Module, computation: Computation, instruction: Instruction) -> tuple[int, int]:
    """Return the bytes read and written. A slice or an update in place counts only its part."""
    names = instruction.operands
    whole = {name: computation.instructions[name] for name in names}
    scope, inner = computation.instructions, [instruction]
    if instruction.opcode == "fusion":
        scope = module.computations[instruction.callees[0]].instructions
        inner = list(scope.values())
        whole = {each.name: each for each in inner if each.opcode == "parameter"}

    needed = _needed(module, scope, inner)
    read = sum(each.nbytes * needed[name] // max(_size(each), 1) for name, each in whole.items())
    return read, min(instruction.nbytes, _written(scope, inner[-1]))


def _written(scope: dict[str, Instruction], root: Instruction) -> int:
    if root.opcode in _UPDATES:
        return scope[root.operands[_UPDATES[root.opcode]]].nbytes
    if root.opcode in ("tuple", "bitcast") and root.operands:
        parts = [scope[name] for name in root.operands]
        return sum(
            _written(scope, part) if part.opcode in _UPDATES else part.nbytes for part in parts
        )
    return root.nbytes


def _needed(
    module: Module, scope: dict[str, Instruction], inner: list[Instruction]
) -> Counter[str]:
    """Return how many elements of each value are read, working back from the result."""
    needed = Counter({inner[-1].name: _size(inner[-1])})
    for user in reversed(inner):
        wanted, made = needed[user.name], max(_size(user), 1)
        for at, name in enumerate(dict.fromkeys(user.operands)):
            size = _size(scope[name])
            if at == 0 and user.opcode in _UPDATES and wanted == made and _is_last(user, inner[-1]):
                updates = _size(scope[user.operands[_UPDATES[user.opcode]]])
                count = updates if _accumulates(module, user) else 0  # the rest stays in place
            elif at == 0 and user.opcode in _PARTS:
                count = wanted
            elif user.opcode in ("reduce", "broadcast") or (size == made and _keeps_order(user)):
                count = wanted if user.opcode == "broadcast" else size * wanted // made
            else:
                count = size if wanted or user.opcode == "tuple" else 0
            needed[name] = min(size, needed[name] + count)
    return needed


def _is_last(update: Instruction, root: Instruction) -> bool:
    return update is root or (root.opcode in ("tuple", "bitcast") and update.name in root.operands)


def _keeps_order(user: Instruction) -> bool:
    """Say whether each element of the result comes from one element of each operand."""
    return bool(_EACH.fullmatch(user.opcode)) or user.opcode in _MOVES


def _accumulates(module: Module, update: Instruction) -> bool:
    combined = (module.computations[name].instructions.values() for name in update.callees)
    return any(_EACH.fullmatch(each.opcode) for body in combined for each in body)


def flops(module: Module, computation: Computation, instruction: Instruction) -> int | None:
    opcode, attributes = instruction.opcode, instruction.attributes
    if opcode == "fusion":
        inner = module.computations[instruction.callees[0]]
        counts = [flops(module, inner, each) for each in inner.instructions.values()]
        return None if None in counts else sum(filter(None, counts))
    operands = [computation.instructions[name] for name in instruction.operands]
    if not any(v.dtype.startswith(_INEXACT) for each in operands for v in each.values):
        return 0
    if "__cudnn$fmha" in attributes and (scores := _SCORES.search(attributes)):
        count = math.prod(map(int, re.findall(r"\d+", scores[1])))
        products = 5 if re.search(r"fmha\w*Backward", attributes) else 2
        return 2 * products * count * int(operands[0].values[0].shape[-1])
    if contracted := _CONTRACTED.search(attributes):  # a `dot`, or a call of cuBLAS
        shape = operands[0].values[0].shape
        depth = math.prod(int(shape[int(axis)]) for axis in re.findall(r"\d+", contracted[1]))
        return 2 * _size(instruction) * depth
    if opcode == "convolution" and (labels := re.search(r"dim_labels=\w+_(\w+)", attributes)):
        features = int(operands[1].values[0].shape[labels[1].index("o")])
        # A strided convolution's transpose spreads its input out, and skips the zeros between.
        spread = re.search(r"lhs_dilate=([\dx]+)", attributes)
        gaps = math.prod(map(int, spread[1].split("x"))) if spread else 1
        return 2 * _size(instruction) * _size(operands[1]) // max(features * gaps, 1)
    if opcode == "reduce-window" and (window := re.search(r"size=([\dx]+)", attributes)):
        return _size(instruction) * math.prod(map(int, window[1].split("x")))
    if opcode == "scatter":
        return _size(operands[-1]) * _accumulates(module, instruction)
    if opcode == "reduce":
        return _size(operands[0])
    return _size(instruction) if _EACH.fullmatch(opcode) else None if opcode in _UNKNOWN else 0
