"""These modules write a generated kernel out as two cells: one to edit, and one that checks it."""

import dataclasses
import functools
import importlib.util

from kernelext.backends.torch.parts import Generated, Graph, Part
from kernelext.model import Kernel
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target
from kernelext.worker import helper

_CELLS = "kernelext.backends.torch.editing.helper.build:cells"


def with_cells(
    placed: Kernel, kernel: Kernel, part: Part, made: Generated, target: Target
) -> Kernel:
    """Return `placed`, able to make its cells. `kernel` is the same kernel as `made` lists it."""
    is_generated = kernel.language in ("triton", "metal") and "user_autotune(" not in kernel.text
    if not (is_generated and isinstance(part, Graph)):
        return placed
    return dataclasses.replace(placed, _cells=functools.partial(_cells, kernel, part, target))


def key(kernel: Kernel) -> tuple[bool, str]:
    """Identify a kernel within its graph. Inductor's decorator differs between processes."""
    return kernel.backward, kernel.text.rpartition("@triton.jit")[2]


def _cells(kernel: Kernel, graph: Graph, target: Target) -> tuple[str, str]:
    refusal = f"`{kernel.name}` can't be edited."
    if kernel.language == "triton" and not importlib.util.find_spec("triton"):
        raise Unavailable(f"{refusal} That needs Triton, which isn't installed.")
    progress.step(f"Writing out {kernel.name}")
    # One more run of Inductor gives the cells of all the graph's kernels.
    found = helper.cached(_CELLS, graph.package, target, graph.backward).get(key(kernel))
    if found is None:
        raise Unavailable(
            f"{refusal} Inductor wrote other code when it ran again, as it may after timing "
            "candidates on the device. Take the kernel from %%kernels instead."
        )
    if isinstance(found, str):
        raise Unavailable(f"{refusal} {found}")
    return found[0], found[1]
