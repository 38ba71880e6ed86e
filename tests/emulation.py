"""The Metal emulator, in a helper process of its own for each C++ compiler."""

import contextlib
import shutil

import pytest

from kernelext.emulators.metal import arguments
from kernelext.emulators.metal.build import Toolchain
from kernelext.worker import Worker

LIBRARY = "kernelext.emulators.metal.library"
PRELUDE = """#include <metal_stdlib>
using namespace metal;
#define I uint i [[thread_position_in_grid]]
#define T uint t [[thread_position_in_threadgroup]]
#define G uint g [[threadgroup_position_in_grid]]
#define BARRIER threadgroup_barrier(mem_flags::mem_threadgroup)
"""


class Kernels:
    """Each attribute launches the kernel of that name, and writes its results back."""

    def __init__(self, worker, tools, source):
        self.worker, self.tools, self.source = worker, tools, source
        self.signatures = worker.call(f"{LIBRARY}:signatures", source, tools)

    def __getattr__(self, name):
        def launch(*values, **options):
            call = arguments.prepare(values, **options)
            changed = self.worker.call(f"{LIBRARY}:launch", self.source, name, call, self.tools)
            for memory, data in changed.items():
                call.memories[memory][:] = data

        return launch


@contextlib.contextmanager
def emulator(folders, compiler, *flags):
    """Yields a function from Metal text to its Kernels. Each run of the tests builds afresh."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    tools = Toolchain((compiler, *flags), folders.getbasetemp() / "metal")
    worker = Worker({})
    try:
        yield lambda source: Kernels(worker, tools, source)
    finally:
        worker.stop()


@pytest.fixture(scope="module", params=["g++", "clang++"])
def build(request, tmp_path_factory):
    with emulator(tmp_path_factory, request.param) as function:
        yield function
