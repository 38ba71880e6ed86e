"""These modules write a generated kernel out as two cells: one to edit, and one that checks it."""

from kernelext.backends.torch.parts import Generated, Part
from kernelext.model import Kernel
from kernelext.targets.table import Target


def with_cells(
    placed: Kernel, kernel: Kernel, part: Part, made: Generated, target: Target
) -> Kernel:
    """Return `placed`, able to make its cells. `kernel` is the same kernel as `made` lists it."""
    return placed
