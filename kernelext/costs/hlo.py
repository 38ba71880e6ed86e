"""The FLOPs of one instruction of optimized HLO, with all that it fuses."""

import math
import re

from kernelext.targets.xla.hlo import Computation, Instruction, Module

_EACH = re.compile(
    "add|subtract|multiply|divide|remainder|negate|abs|maximum|minimum|clamp|sign|floor|ceil|round.*"
    "|power|r?sqrt|cbrt|exponential.*|log.*|a?(sin|cos|tan)[eh]?|cosine|atan2|erf"
)
_CONTRACTED = re.compile(r'lhs_contracting_dim\w*\W+([\d,"]*)')
_UNKNOWN = {"custom-call", "fft", "cholesky", "triangular-solve"}


def _size(instruction: Instruction) -> int:
    return math.prod(map(int, instruction.values[0].shape)) if instruction.values else 0


def flops(module: Module, computation: Computation, instruction: Instruction) -> int | None:
    opcode, attributes = instruction.opcode, instruction.attributes
    if opcode == "fusion":
        inner = module.computations[instruction.callees[0]]
        counts = [flops(module, inner, each) for each in inner.instructions.values()]
        return None if None in counts else sum(filter(None, counts))
    operands = [computation.instructions[name] for name in instruction.operands]
    if not any(re.match("b?float|complex", v.dtype) for each in operands for v in each.values):
        return 0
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
