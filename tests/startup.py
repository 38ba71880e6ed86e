# The tests' Jupyter kernels run this first. The top-level conftest.py says why.

__import__("gc").set_threshold(20_000)  # which leaves no name in the notebook
