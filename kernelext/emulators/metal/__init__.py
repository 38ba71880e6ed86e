"""These modules run Metal kernels on the CPU. They need a C++ compiler and NumPy, not torch."""
