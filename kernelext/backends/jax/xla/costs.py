"""This module counts the FLOPs and bytes of an instruction of optimized HLO, with all it fuses."""

import math
import re

from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module

_EACH = re.compile(
    "add|subtract|multiply|divide|remainder|negate|abs|maximum|minimum|clamp|sign|floor|ceil|round.*"
    "|power|r?sqrt|cbrt|exponential.*|log.*|a?(sin|cos|tan)[eh]?|cosine|atan2|erf"
)
_CONTRACTED = re.compile(r'lhs_contracting_dim\w*\W+([\d,"]*)')
_SCORES = re.compile(r"intermediate_tensor_shape.*?dimensions\W+([^\]]*)")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which operand is written
_PARTIAL = {"slice", "dynamic-slice", "gather", *_UPDATES}  # these touch part of their operand
_UNKNOWN = {"custom-call", "fft", "cholesky", "triangular-solve"}


def _size(instruction: Instruction) -> int:
    return math.prod(map(int, instruction.values[0].shape)) if instruction.values else 0


def traffic(module: Module, computation: Computation, instruction: Instruction) -> tuple[int, int]:
    """Return the bytes read and written. A slice or an update in place counts only its part."""
    names = instruction.operands
    whole = {name: computation.instructions[name] for name in names}
    scope, inner = computation.instructions, [instruction]
    if instruction.opcode == "fusion":
        scope = module.computations[instruction.callees[0]].instructions
        inner = list(scope.values())
        whole = {each.name: each for each in inner if each.opcode == "parameter"}

    def part(user: Instruction) -> int:
        """Return the bytes of its first operand that an instruction touches."""
        if user.opcode in _UPDATES:
            return scope[user.operands[_UPDATES[user.opcode]]].nbytes
        return user.nbytes

    read = 0
    for name, array in whole.items():
        users = [each for each in inner if name in each.operands]
        partly = all(u.opcode in _PARTIAL and name not in u.operands[1:] for u in users)
        read += min(array.nbytes, sum(map(part, users))) if partly else array.nbytes
    return read, min(instruction.nbytes, part(inner[-1]))


def flops(module: Module, computation: Computation, instruction: Instruction) -> int | None:
    opcode, attributes = instruction.opcode, instruction.attributes
    if opcode == "fusion":
        inner = module.computations[instruction.callees[0]]
        counts = [flops(module, inner, each) for each in inner.instructions.values()]
        return None if None in counts else sum(filter(None, counts))
    operands = [computation.instructions[name] for name in instruction.operands]
    if not any(re.match("b?float|complex", v.dtype) for each in operands for v in each.values):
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
        return 2 * _size(instruction) * _size(operands[1]) // max(features, 1)
    if opcode == "reduce-window" and (window := re.search(r"size=([\dx]+)", attributes)):
        return _size(instruction) * math.prod(map(int, window[1].split("x")))
    if opcode == "reduce":
        return _size(operands[0])
    return _size(instruction) if _EACH.fullmatch(opcode) else None if opcode in _UNKNOWN else 0
