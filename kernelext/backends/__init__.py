"""A back end holds what kernelext knows about one framework, JAX or PyTorch."""
