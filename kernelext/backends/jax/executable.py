"""Compiles a staged cell for a device, once."""

import time
from typing import Any

import jax

from kernelext.backends.jax import sharding
from kernelext.backends.jax.xla.fingerprint import CALLBACKS, fingerprint
from kernelext.backends.jax.xla.program import map_equations
from kernelext.support import progress
from kernelext.support.caches import Recent

_on_one: Any = getattr(jax.sharding, "make_single_device_sharding", None)  # its name from jax 0.12
_on_one = _on_one or jax.sharding.SingleDeviceSharding
_executables: Recent[tuple[Any, list[Any]]] = Recent(64)


def compiled(jaxpr: Any, device: Any, arguments: list[Any]) -> tuple[Any, float]:
    """An executable of the constants and then the inputs, and the seconds that it took to make.

    With no `device`, the arguments' shardings and the current mesh say where it runs.
    """
    where = device or (sharding.context(), tuple(map(_committed, arguments)))
    callbacks: list[Any] = []
    key = (fingerprint(jaxpr, callbacks), where, repr(jax.config.values))
    start = time.perf_counter()
    executable, called = _executables.get(
        key, lambda: (_compile(jaxpr, device, arguments, callbacks), callbacks)
    )
    called[:] = callbacks
    return executable, time.perf_counter() - start if called is callbacks else 0.0


def _compile(jaxpr: Any, device: Any, arguments: list[Any], callbacks: list[Any]) -> Any:
    jaxpr = _calling_through(jaxpr, callbacks) if callbacks else jaxpr

    def cell(*arrays: Any) -> Any:
        count = len(jaxpr.constvars)
        return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

    progress.step("Compiling with XLA")
    lowered = jax.jit(cell, out_shardings=device and _on_one(device)).lower(*arguments)
    return progress.interruptibly(lowered.compile)


def _calling_through(jaxpr: Any, callbacks: list[Any]) -> Any:
    """Each host callback is looked up when it is called, so that a later run can bring its own."""
    positions = {id(callback): at for at, callback in enumerate(callbacks)}

    def indirect(eqn: Any) -> dict[str, Any]:
        if eqn.primitive.name not in CALLBACKS:
            return {}
        at = positions[id(eqn.params["callback"])]
        return {"params": {**eqn.params, "callback": lambda *arrays: callbacks[at](*arrays)}}

    return map_equations(jaxpr, indirect)


def _committed(array: Any) -> Any:
    return getattr(array, "sharding", None), getattr(array, "committed", False)
