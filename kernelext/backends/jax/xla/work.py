"""This module describes the work of an instruction of optimized HLO, with all that it fuses."""

import math
import re
from typing import Literal

from kernelext.backends.jax.xla import collectives
from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module
from kernelext.model import Value
from kernelext.model.work import (
    Attention,
    Convolution,
    Exchange,
    Part,
    Precision,
    Product,
    Sweep,
    Work,
    precision_of,
)

_ALGORITHM = re.compile(r"dot_(bf16|tf32|f16|f32)_\w+?_f\d+(?:_x(\d))?\b", re.IGNORECASE)
_ALGORITHMS: dict[str, Precision] = {"bf16": "bfloat16", "tf32": "tf32", "f16": "float16"}
_UNKNOWN = {"custom-call", "fft", "cholesky", "triangular-solve", "dot", "convolution"}
_UNKNOWN |= {"ragged-dot", "scaled-dot", "call", "send", "recv", "infeed", "outfeed"}
_SORTS = re.compile("sort|topk", re.IGNORECASE)
_RADIX_PASSES = 4


def of_instruction(
    module: Module, computation: Computation, instruction: Instruction, nbytes: int, flops: int
) -> Work:
    scope, inner = computation, [instruction]
    if instruction.opcode in ("fusion", "async-start"):
        scope = module.computations[instruction.callees[0]]
        inner = list(scope.instructions.values())
    parts, gap = [], None
    for each in inner:
        if each.opcode in _UNKNOWN or collectives.OPCODE.fullmatch(each.opcode):
            operands = [scope.instructions[name] for name in each.operands]
            if part := _part(each, operands, nbytes):
                parts.append(part)
            else:
                target = re.search(r'custom_call_target="(.*?)"', each.attributes)
                gap = target[1] if target else each.opcode
    if gap or not parts:
        is_reducing = any(each.opcode == "reduce" for each in inner)
        return Work(
            (Sweep(nbytes, "rows" if is_reducing else "pointwise", operations=flops),), gap=gap
        )
    return Work(tuple(parts))


def precision(dtype: str, settings: str) -> tuple[Precision | None, int]:
    """Return what a product is done in, and in how many passes. JAX's default allows TF32."""
    if algorithm := _ALGORITHM.search(settings):
        return _ALGORITHMS.get(algorithm[1].lower(), "float32"), int(algorithm[2] or 1)
    return precision_of(dtype, "highest" not in settings.lower()), 1


def _part(instruction: Instruction, operands: list[Instruction], nbytes: int) -> Part | None:
    attributes = instruction.attributes
    if collective := collectives.OPCODE.fullmatch(instruction.opcode):
        devices, near = collectives.group(attributes, 0)
        size = sum(operand.nbytes for operand in operands)
        size *= devices if collective[1] == "all-gather" else 1
        return Exchange(collective[1], size, devices, near) if devices else None
    if _SORTS.search("".join(re.findall(r'custom_call_target="(.*?)"', attributes))):
        return Sweep(nbytes * _RADIX_PASSES, "rows", launches=_RADIX_PASSES)
    values = [value for operand in operands for value in operand.values[:1]]
    kind, passes = precision(values[0].dtype, attributes) if values else (None, 1)
    if kind is None:
        return None
    if "__cudnn$fmha" in attributes:
        scores = _numbers(r"intermediate_tensor_shape.*?dimensions\W+([^\]]*)", attributes)
        sizes = math.prod(scores[:-2]), scores[-2], scores[-1], _shape(values[0])[-1]
        is_causal, is_backward = 'CAUSAL"' in attributes, re.search(r"fmha\w*Backward", attributes)
        return Attention("cudnn", *sizes, kind, nbytes, is_causal, bool(is_backward))
    if "dim_labels=" in attributes:
        return _convolution(attributes, (values[0], values[1], instruction.values[0]), kind)
    if instruction.opcode != "dot" and "lhs_contracting_dim" not in attributes:
        return None
    left = _shape(values[0])
    batch, k = (
        math.prod(
            left[axis]
            for axis in _numbers(rf'lhs_{name}_dim\w*"?[=:]\W*?([\d,"]*)[]}}]', attributes)
        )
        for name in ("batch", "contracting")
    )
    m = math.prod(left) // max(batch * k, 1)
    n = math.prod(_shape(instruction.values[0])) // max(batch * m, 1)
    return Product(batch, m, n, k * passes, kind, nbytes)


def _convolution(attributes: str, arrays: tuple[Value, Value, Value], kind: Precision) -> Part:
    """A call of cuDNN for a gradient has the labels and the window of the forward convolution."""
    x, weight, y = arrays
    computes: Literal["result", "data", "weights"] = "result"
    if "convBackwardInput" in attributes:
        computes, x, y = "data", y, x
    elif "convBackwardFilter" in attributes:
        computes, weight, y = "weights", y, weight
    labels = re.findall(r"dim_labels=(\w+)_(\w+)->(\w+)", attributes)[0]
    ins, window, outs = (
        dict(zip(names, _shape(array), strict=True))
        for names, array in zip(labels, (x, weight, y), strict=True)
    )
    axes = sorted(name for name in ins if name.isdigit())
    image_in, taps, image_out = (tuple(of[axis] for axis in axes) for of in (ins, window, outs))
    groups = max(ins["f"] // max(window["i"], 1), 1)
    is_strided = max(_numbers(r"stride=([\dx]+)", attributes), default=1) > 1
    sizes = ins["b"], ins["f"], outs["f"], groups, image_in, image_out, taps
    return Convolution(computes, *sizes, kind, is_strided, labels[0].endswith("f"))


def _shape(value: Value) -> list[int]:
    return list(map(int, value.shape))


def _numbers(pattern: str, text: str) -> list[int]:
    found = re.search(pattern, text)
    return list(map(int, re.findall(r"\d+", found[1]))) if found else []
