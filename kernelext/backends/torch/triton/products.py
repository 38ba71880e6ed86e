"""This module says of each `tl.dot` whether it runs on tensor cores, and if it doesn't, why."""

import re

from kernelext.backends.torch.triton.instructions import Instructions
from kernelext.backends.torch.triton.ttgir import Module, Operation
from kernelext.model import Product
from kernelext.targets.table import Target

_PRODUCTS = {"dot", "dot_scaled", "warp_group_dot", "tc_gen5_mma", "tc_gen5_mma_scaled"}


def read(module: Module, code: Instructions, target: Target) -> tuple[Product, ...]:
    found = {}
    for operation in module.walk():
        if operation.name.rpartition(".")[2] in _PRODUCTS:
            # A product that is left to ordinary arithmetic keeps an ordinary layout.
            is_plain = operation.name == "tt.dot" and "#mma" not in operation.types
            names = (code.tensor.get(operation.position), *code.tensor.values())
            name = None if is_plain else next(filter(None, names), None)
            reason = None if name else _why_not(operation, target)
            found[operation.position] = Product(operation.line, name, reason)
    return tuple(found.values())


def _why_not(operation: Operation, target: Target) -> str:
    operands = re.findall(r"<((?:\d+x)+)(\w+)", operation.types)[:2]
    dtype = operands[0][1]
    if target.kind == "cuda" and target.card and target.card.capability < (8, 0):
        return f"This Triton has no tensor-core code for {dtype} on {target.card.arch}."
    if target.kind == "cuda" and dtype == "f32" and "inputPrecision = tf32" not in operation.text:
        return (
            "It multiplies in full float32, which tensor cores can't. Use half precision, or allow "
            'TF32 with input_precision="tf32" or torch.set_float32_matmul_precision("high").'
        )
    shapes = " by ".join(shape.removesuffix("x") for shape, _ in operands)
    return f"Triton has no tensor-core instruction on {target.name} for {shapes} in {dtype}."
