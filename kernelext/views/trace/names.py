"""This module gives a kernel a short name, made of what it does and where."""

from kernelext.model import Kernel


def short_name(kernel: Kernel) -> str:
    """Return words such as "layer_norm + add in h[*].ln_1"."""
    return " in ".join(filter(None, (what(kernel), kernel.module)))


def what(kernel: Kernel) -> str:
    return " + ".join(kernel.ops[:3]) or kernel.name
