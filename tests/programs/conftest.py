"""This module frees what the compilers keep of a whole model, once its tests are over."""

import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def forget_the_models():
    """Millions of objects would otherwise slow every later walk of the cycle collector."""
    yield
    jax.clear_caches()
