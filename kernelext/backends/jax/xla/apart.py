"""This module has XLA compile a large program for the CPU in another process.

XLA's compiler can't be interrupted, but a process can be ended. The executable comes back as
bytes, just as it does from JAX's persistent cache.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

from kernelext.backends.jax import hooks
from kernelext.worker import Worker, helper

LARGE = 4000  # lines of StableHLO. Fewer compile in seconds, and a process takes one to start.
_COMPILE = "kernelext.backends.jax.helper.own_cpu:compile_to_bytes"
_TARGET = re.compile(r'custom_call @"?([\w.$]+)')
_JAXS_OWN = ("lapack_", "Sharding", "xla.", "sdy.", "mhlo.", "stablehlo.", "annotate_", "Layout")
_asking: set[int] = set()  # the threads whose compilations go to the other process
_lock, _patch = threading.Lock(), contextlib.ExitStack()


def compiled(client: Any, module: Any, devices: Any, options: Any, *callbacks: Any) -> Any | None:
    """Return the loaded executable, or None if this program is to be compiled here."""
    if client.platform != "cpu" or any(callbacks) or not hooks.APART:
        return None
    text = module.operation.get_asm(large_elements_limit=16)
    # Only the notebook has the user's own foreign functions.
    is_portable = all(name.startswith(_JAXS_OWN) for name in _TARGET.findall(text))
    if text.count("\n") < LARGE or not is_portable:
        return None
    ids = [device.id for device in devices]
    request = hooks.module_to_bytecode(module), ids, options.SerializeAsString()
    # The helper process has one device, so a program for others gets a process of its own.
    count = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(max(ids) + 1)}
    worker = Worker(count) if any(ids) else helper
    try:
        serialized = worker.call(_COMPILE, *request)
    finally:
        if worker is not helper:
            worker.stop()
    return client.deserialize_executable(serialized, devices, options)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Send what JAX compiles on this thread to the other process, if it is large."""
    with _lock:
        if not _asking:
            _patch.enter_context(hooks.APART.wrapping({"backend_compile_and_load": _compile}))
        _asking.add(threading.get_ident())
    try:
        yield
    finally:
        with _lock:  # an abandoned thread may end at any time
            _asking.discard(threading.get_ident())
            if not _asking:
                _patch.close()


def _compile(usual: Any, *arguments: Any) -> Any:
    executable = compiled(*arguments) if threading.get_ident() in _asking else None
    return usual(*arguments) if executable is None else executable
