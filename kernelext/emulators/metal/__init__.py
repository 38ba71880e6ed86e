"""Runs Metal kernels on the CPU. It needs a C++ compiler and NumPy, and doesn't import torch."""
