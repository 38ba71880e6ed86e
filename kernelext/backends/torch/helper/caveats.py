"""This module finds where the real device could get other kernels than ours, or none at all."""

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import listing, tags
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.parts import Note
from kernelext.backends.torch.triton import written
from kernelext.targets.table import Target

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default}
_ATTENTION = (
    "PyTorch picks attention's kernel at run time, from the device and its libraries. "
    "This is the one that its rules give for {}."
)
_PADDING = (
    "On the device Inductor times this product, and may pad its sizes to a multiple of 16 bytes."
)
_LIBRARY_LAYERS = ("mkldnn_rnn_layer", "_for_cpu")


def decomposed_elsewhere(package: Package, target: Target) -> Iterator[Note]:
    """Yield a note if the notebook's ATen graphs may not be those that this target would get."""
    traced = package.traced_for
    attends = any(b"aten._scaled_dot_product" in graph.data for graph in package.aten)
    if traced.kind != target.kind or (attends and traced.card != target.card):
        message = (
            "Only the notebook can trace this graph (it has a custom operator, say), so its "
            f"operators are those of {traced.name}. Run the cell with -t {target.name}."
        )
        yield message, ()


def obstacle(module: Any, target: Target) -> Note | None:
    """Say why this graph can have no kernels for the target, if that is known beforehand."""
    if target.device_type == "cuda" and importlib.util.find_spec("triton") is None:
        how = "Triton has no build for macOS" if sys.platform == "darwin" else "%pip install triton"
        message = f"Kernels for {target.name} are written in Triton, which isn't installed ({how})."
        return message, ()
    for node in module.graph.nodes:
        if written.is_launch(node) and target.device_type != "cuda":
            return "A Triton kernel needs a GPU target, such as -t h100.", tags.of(node)
        what = "a value computed here" if node.op == "call_function" else f"`{node.name}`"
        for value in listing.values(node) if target.card and node.op != "output" else ():
            if isinstance(value, torch.Tensor) and (lack := _lack(value, target)):
                return lack.format(what), tags.of(node)
    return None


def _lack(tensor: Any, target: Target) -> str | None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided:
        return "Only the CPU's code can be generated for a sparse tensor, and {} is one."
    if target.kind == "metal" and tensor.dtype not in (*hooks.DTYPE_TO_METAL, torch.complex64):
        return f"Metal has no {dtype}, and {{}} is {dtype}."
    is_before_ampere = target.kind == "cuda" and target.card and target.card.capability < (8, 0)
    if dtype == "bfloat16" and is_before_ampere:
        return f"torch.compile leaves bfloat16 uncompiled on {target.name}, and {{}} is bfloat16."
    return None


def of_graph(module: Any, target: Target, exact: bool) -> Iterator[Note]:
    """Yield a note for each doubt. `exact` says that the graph was traced on the target itself."""
    for node in tags.operations(module) if target.card and not exact else ():
        name = str(node.target)
        if any(word in name for word in _LIBRARY_LAYERS):
            yield f"{name} is the CPU's operator. {target.name} has its own.", tags.of(node)
        elif "_scaled_dot_product" in name and "backward" not in name:
            yield _ATTENTION.format(target.name), tags.of(node)
        elif node.target in _PRODUCTS and target.kind != "metal" and _may_be_padded(node):
            yield _PADDING, tags.of(node)


def _may_be_padded(node: Any) -> bool:
    a, b = (listing.values(operand)[0] for operand in node.args[-2:])
    sizes = [*a.shape[-2:], b.shape[-1]]
    # Inductor leaves alone a product that is bound by memory, as any small one is.
    large = all(isinstance(size, int) and size >= 32 for size in sizes)
    return large and any(size * a.element_size() % 16 for size in sizes)
