"""Triton kernels compiled ahead of time, with no GPU. All of it runs in the helper process."""
