"""Metal and Triton kernels on the CPU. Kernels can crash or spin, so this runs in the helper."""
