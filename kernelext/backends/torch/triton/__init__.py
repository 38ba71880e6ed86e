"""These modules read Triton kernels, whether Inductor generated them or the user wrote them."""

NEEDS_A_GPU = "A Triton kernel needs a GPU target, such as -t h100."
