"""These emulate Metal and Triton kernels in the helper process, as a kernel can crash or spin."""
