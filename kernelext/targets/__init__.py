"""From a graph to the kernels of one device."""
