"""These modules compile a jaxpr with XLA, and read its stages and kernels."""
