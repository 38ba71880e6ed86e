"""In the helper: where the real device could get other kernels than those generated here."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelext.targets.inductor import listing, tags
from kernelext.targets.inductor.package import Package
from kernelext.targets.table import Target

Note = tuple[str, tags.Tags]

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default}
_ATTENTION = (
    "PyTorch picks attention's kernel at run time, from the device and its libraries. "
    "This is the one that its rules give for {}."
)
_PADDING = (
    "On the device Inductor times this product, and may pad its sizes to a multiple of 16 bytes."
)
_LIBRARY_LAYERS = ("mkldnn_rnn_layer", "_for_cpu")


def decomposed_elsewhere(package: Package) -> str:
    attention = " Attention is shown decomposed." if package.aten_elsewhere else ""
    return (
        "This graph holds something that only the notebook can trace, such as a custom operator, "
        f"so its operators were decomposed as for {package.traced_on}.{attention}"
    )


def of_graph(module: Any, target: Target, exact: bool) -> Iterator[Note]:
    """`exact` says that the graph was traced on the target itself."""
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
