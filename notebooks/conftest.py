"""This module chooses the notebooks that run as tests, since a notebook can't carry a mark."""

import importlib.util

# Triton has no macOS build, and one notebook needs it.
collect_ignore = [] if importlib.util.find_spec("triton") else ["02_any_device.ipynb"]

# The newest JAX is tested in the conda environment. These also try its Python and its compiler.
IN_CONDA = ["01_tour.ipynb", "04_metal.ipynb"]


def pytest_itemcollected(item):
    if item.path.name in IN_CONDA:
        item.add_marker("jax_release")
