"""This module chooses the notebooks that run as tests, since a notebook can't carry a mark."""

import importlib.util

# Triton has no macOS build, and these notebooks need it.
WITH_TRITON = ["02_any_device.ipynb", "12_triton.ipynb"]
collect_ignore = [] if importlib.util.find_spec("triton") else WITH_TRITON

# The newest JAX is tested in the conda environment. These also try its Python and its compiler.
IN_CONDA = ["01_tour.ipynb", "04_metal.ipynb"]


def pytest_itemcollected(item):
    if item.path.name in IN_CONDA:
        item.add_marker("jax_release")
