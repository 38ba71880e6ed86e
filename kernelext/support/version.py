"""This module holds kernelext's own release number, which pyproject.toml repeats."""

__version__ = "0.1.0"
