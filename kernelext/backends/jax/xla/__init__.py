"""XLA's stages and kernels for a jaxpr."""
