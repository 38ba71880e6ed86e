"""Compiles a staged cell for a device, once."""

import collections
import time
from collections.abc import Hashable
from typing import Any

import jax

from kernelext import progress
from kernelext.frontends.jax import sharding
from kernelext.targets.xla.fingerprint import fingerprint

_MOST_KEPT = 64
_on_one = getattr(jax.sharding, "make_single_device_sharding", None)  # its name from jax 0.12
_on_one = _on_one or jax.sharding.SingleDeviceSharding
_executables: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def compiled(jaxpr: Any, device: Any, arguments: list[Any]) -> tuple[Any, float]:
    """An executable of the constants and then the inputs, and the seconds that it took to make.

    With no `device`, the arguments' shardings and the current mesh say where it runs.
    """
    where = device or (sharding.context(), tuple(map(_committed, arguments)))
    key = (fingerprint(jaxpr), where, repr(jax.config.values))
    if executable := _executables.pop(key, None):
        _executables[key] = executable  # now the latest
        return executable, 0.0

    def cell(*arrays: Any) -> Any:
        count = len(jaxpr.constvars)
        return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

    progress.step("Compiling with XLA")
    start = time.perf_counter()
    lowered = jax.jit(cell, out_shardings=device and _on_one(device)).lower(*arguments)
    _executables[key] = progress.interruptibly(lowered.compile)
    if len(_executables) > _MOST_KEPT:
        _executables.popitem(last=False)
    return _executables[key], time.perf_counter() - start


def _committed(array: Any) -> Any:
    return getattr(array, "sharding", None), getattr(array, "committed", False)
