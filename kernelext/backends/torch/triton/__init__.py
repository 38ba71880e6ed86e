"""Triton kernels, generated or hand-written, compiled ahead of time with no GPU."""
