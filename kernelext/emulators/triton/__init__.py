"""Triton kernels on CPU tensors, by Triton's own interpreter with what it lacks filled in."""
