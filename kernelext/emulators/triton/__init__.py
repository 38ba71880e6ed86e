"""These modules run Triton kernels on the CPU, by filling the gaps in Triton's own interpreter."""
