"""This module sets up the processes that run the tests, and shares the tests between them."""

import atexit
import gc
import os
import runpy
import shutil
from pathlib import Path

import psutil
import pytest
from xdist.scheduler import LoadFileScheduling

from kernelext.support.cores import usable_cores

# A worker grows to 4 GiB, and beside it run the helper process, compilers and Jupyter's kernels.
MEMORY_PER_WORKER = 7 * 2**30
MOST_WORKERS = 6  # the browser tests take about a sixth of the time, and can't be divided
PROCESSES = Path(__file__).parent / "tests" / "processes"
SHARING = ("tests/browser/", "tests/features/engine/")  # each folder's tests share a server
# These start first, so that the workers end together. `--durations=0` shows what belongs here.
LONGEST = [
    *SHARING,
    "tests/programs/",
    "tests/soak/",
    "tests/features/check/",
    "tests/cell/test_generated_cells.py",
    "tests/emulators/",
    "notebooks/",
]


def pytest_addoption(parser):
    parser.addoption("--firefox", action="store_true", help="run the browser tests in Firefox")


def pytest_configure():
    # OpenMP's idle threads would otherwise spin on the cores that other workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # and so would NumPy's
    # Inductor would otherwise build and load a program for each set of vector instructions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    # A test must not depend on what an earlier one has lowered. Those of that cache turn it on.
    os.environ["KERNELEXT_KEEP_LOWERED"] = "0"
    runpy.run_path(str(PROCESSES / "sitecustomize.py"))
    append_to_variable("PYTHONPATH", PROCESSES)
    if shutil.which("ld.gold") and "CXX" not in os.environ:  # conda's compiler has its own linker
        append_to_variable("COMPILER_PATH", PROCESSES)


def append_to_variable(name, folder):
    folders = [*filter(None, os.environ.get(name, "").split(os.pathsep)), str(folder)]
    os.environ[name] = os.pathsep.join(dict.fromkeys(folders))


def pytest_sessionfinish():
    # pytest would collect five more times as it exits, and each takes seconds by then.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules would report leaks


def pytest_xdist_auto_num_workers():
    """Give each core a worker, as far as the memory allows."""
    affordable = psutil.virtual_memory().total // MEMORY_PER_WORKER
    return max(1, min(usable_cores(), affordable, MOST_WORKERS))


class ByFile(LoadFileScheduling):
    """One worker runs a whole file, or a whole folder of tests that share a server."""

    def _split_scope(self, nodeid):
        return next(filter(nodeid.startswith, SHARING), super()._split_scope(nodeid))


def pytest_xdist_make_scheduler(config, log):
    config.option.loadscopereorder = False  # or the files with the most tests would come first
    return ByFile(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def place(item):
        places = (n for n, path in enumerate(LONGEST) if item.nodeid.startswith(path))
        return next(places, len(LONGEST))

    items.sort(key=place)
