"""These modules read Triton kernels, whether Inductor generated them or the user wrote them."""
