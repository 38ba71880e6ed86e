"""This module gives tests an IPython shell with kernelext loaded, and acts on their marks."""

import importlib.util
import signal
import sys
import textwrap

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

FRAMEWORKS = ["jax", "torch"]
JAX = """
import jax, jax.numpy as jnp, numpy as np
from jax import lax
x = jnp.arange(1.0, 5.0)
w = jnp.eye(4) * 2
"""
TORCH = """
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x = torch.arange(1.0, 5.0)
w = torch.eye(4) * 2
"""


def pytest_configure():
    import jax
    import quick_calls

    quick_calls.install()
    jax.config.update("jax_num_cpu_devices", 8)  # to test placement and sharding for real
    # A shell's background job ignores interrupts, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    """Turn `release` into the mark of the framework whose notebook a test uses, or into both."""
    if item.get_closest_marker("release"):
        either = item.callspec.params.get("either_nb") if hasattr(item, "callspec") else None
        used = [name for name in FRAMEWORKS if name == either or f"{name}_nb" in item.fixturenames]
        for name in used or FRAMEWORKS:
            item.add_marker(f"{name}_release")


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    for kind in ("cuda", "mps"):
        if item.get_closest_marker(kind):
            from kernelext.targets import devices

            framework = "jax" if "jax" in item.name else "torch"
            if kind not in devices.kinds(framework):
                pytest.skip(f"needs a {kind} device for {framework}")


@pytest.fixture(autouse=True)
def forget_compilations():
    """While Dynamo holds a compilation of the user's, each trace searches all objects."""
    yield
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        sys.modules["torch"].compiler.reset()


class Notebook:
    def __init__(self, shell):
        self.shell = shell
        self.names = shell.user_ns

    def __getitem__(self, name):
        return self.names[name]

    def typed(self, cell):
        """Run a cell exactly as given, and return its value or raise its error."""
        outcome = self.shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    def __call__(self, cell):
        return self.typed(textwrap.dedent(cell).strip("\n"))

    @property
    def last_number(self):
        return len(self.shell.history_manager.input_hist_raw) - 1


@pytest.fixture
def nb():
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    # Errors are raised again for the test to read, so IPython needn't spend a second showing each.
    config.InteractiveShell.xmode = "Minimal"
    shell = InteractiveShell.instance(config=config, cache_size=0)
    shell.run_cell("%load_ext kernelext").raise_error()
    yield Notebook(shell)
    # Not shell.reset(): it takes a while, and would number the next cells from 1 again.
    for name in shell.user_ns.keys() - shell.user_ns_hidden.keys():
        if not name.startswith("_"):
            del shell.user_ns[name]


@pytest.fixture
def jax_nb(nb):
    nb(JAX)
    return nb


@pytest.fixture
def torch_nb(nb):
    nb(TORCH)
    return nb


@pytest.fixture(params=FRAMEWORKS)
def either_nb(request, nb):
    """Run the test once for each framework, with its array module bound to `xp`."""
    nb(JAX + "xp = jnp" if request.param == "jax" else TORCH + "xp = torch")
    return nb
