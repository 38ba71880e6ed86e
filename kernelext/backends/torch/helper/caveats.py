"""This module finds where the real device could get other kernels than ours, or none at all."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks, refusals
from kernelext.backends.torch.inductor import listing, tags
from kernelext.backends.torch.inductor.launches import Launches
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.parts import Note
from kernelext.backends.torch.triton import NEEDS_A_GPU, written
from kernelext.model import Kernel
from kernelext.targets.table import Target

_LIBRARY_LAYERS = ("mkldnn_rnn_layer", "_for_cpu")


def decomposed_elsewhere(package: Package, target: Target) -> Iterator[Note]:
    """Yield a note if the notebook's ATen graphs may not be those that this target would get."""
    traced = package.traced_for
    attends = any(b"aten._scaled_dot_product" in graph.data for graph in package.aten)
    if traced.kind != target.kind or (attends and traced.card != target.card):
        message = (
            "This graph can't be traced again for another target, as it has a custom operator or "
            f"the like, so its operators are those of {traced.name}. Run the cell with "
            f"-t {target.name}."
        )
        yield message, ()


def obstacle(module: Any, target: Target) -> Note | None:
    """Say why this graph can have no kernels for the target, if that is known beforehand."""
    for node in module.graph.nodes:
        if written.is_launch(node) and target.device_type != "cuda":
            return NEEDS_A_GPU, tags.of(node)
    return next(_about_values(module, target, _lack), None)


def refused_values(module: Any, target: Target) -> list[Note]:
    """List the first value whose dtype the device lacks. Those that follow from it add nothing."""
    found = _about_values(module, target, lambda t, *rest: refusals.of_dtype(t.dtype, *rest))
    return list(itertools.islice(found, 1))


def refused_launches(found: Launches, kernels: list[Kernel], target: Target) -> Iterator[Note]:
    for op, dtypes, tagged in found.operators:
        if message := refusals.of_operator(op, dtypes, target):
            yield message, tuple(tagged)
    for kernel in (kernel for kernel in kernels if kernel.language == "triton"):
        # Inductor sizes its own kernels for the card, but it doesn't ask which float8 that has.
        is_doubtful = "user_autotune(" in kernel.text or "fp8" in kernel.text
        if is_doubtful and importlib.util.find_spec("triton"):
            from kernelext.backends.torch.helper.compile_triton import refusal

            if message := refusal(kernel.name, kernel.text, target):
                yield message, tuple(origin.id for origin in kernel.origins)


def _about_values(module: Any, target: Target, judge: Callable[..., str | None]) -> Iterator[Note]:
    for node in module.graph.nodes if target.card else ():
        what = "a value computed here" if node.op == "call_function" else f"`{node.name}`"
        for value in listing.values(node) if node.op != "output" else ():
            is_there = isinstance(value, torch.Tensor) and value.device.type == target.device_type
            if is_there and (message := judge(value, what, target)):
                yield message, tags.of(node)


def _lack(tensor: Any, what: str, target: Target) -> str | None:
    if tensor.layout != torch.strided:
        return f"Only the CPU's code can be generated for a sparse tensor, and {what} is one."
    is_before_ampere = target.kind == "cuda" and target.card and target.card.capability < (8, 0)
    if tensor.dtype == torch.bfloat16 and is_before_ampere:
        return (
            f"torch.compile leaves bfloat16 uncompiled on {target.name}, and {what} is bfloat16. "
            "Use float16 or float32."
        )
    if target.kind == "metal" and tensor.dtype not in (*hooks.DTYPE_TO_METAL, torch.complex64):
        return refusals.not_in_metal(tensor.dtype, what)
    return None


def of_graph(module: Any, target: Target, exact: bool) -> Iterator[Note]:
    """Yield a note for each doubt. `exact` says that the graph was traced on the target itself."""
    for node in tags.operations(module) if target.card and not exact else ():
        name = str(node.target)
        if any(word in name for word in _LIBRARY_LAYERS):
            message = f"`{name}` is the CPU's operator, and {target.name} would run another."
            yield f"{message} Run the cell with -t {target.name}.", tags.of(node)
