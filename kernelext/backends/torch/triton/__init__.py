"""These modules read Triton kernels, whether Inductor generated them or the user wrote them."""

import sys

NEEDS_A_GPU = "A Triton kernel needs a GPU target, such as -t h100."


def how_to_get() -> str:
    is_linux = sys.platform == "linux"
    return "Get it with: %pip install triton" if is_linux else "It is built only for Linux."
