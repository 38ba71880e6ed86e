"""This module compiles a staged cell for a device, for `%%run_on`, `%%check` and `%%bench`."""

import time
from functools import partial
from typing import Any

import jax

from kernelext.backends.jax import sharding
from kernelext.backends.jax.xla import apart
from kernelext.backends.jax.xla.fingerprint import CALLBACKS
from kernelext.backends.jax.xla.lowering import Lowering
from kernelext.backends.jax.xla.program import AbstractProgram, map_equations
from kernelext.backends.jax.xla.recipe import XlaRecipe
from kernelext.support import progress
from kernelext.support.caches import Recent
from kernelext.targets.table import Target

_on_one: Any = getattr(jax.sharding, "make_single_device_sharding", None)  # its name from jax 0.12
_on_one = _on_one or jax.sharding.SingleDeviceSharding

# JAX's executable, the code that XLA dumped for it, and the list of host callbacks that it calls.
Cache = Recent[tuple[Any, Lowering | None, list[Any]]]


class Executable:
    """An Executable is a compiled program, to be called with arrays like `arguments`.

    With no `device`, the arguments' shardings and the current mesh say where it runs. Given the
    device's `target`, XLA also dumps its code as it compiles, for `recipe`. Given a `cache`, an
    equal program that was compiled earlier is used again, and `compile_seconds` is zero.
    """

    def __init__(
        self,
        program: AbstractProgram,
        arguments: list[Any],
        device: Any,
        target: Target | None = None,
        cache: Cache | None = None,
    ) -> None:
        self._program, self._target, self.compile_seconds = program, target, 0.0
        self.donated = program.donated  # the positions of the arguments that a call deletes
        callbacks: list[Any] = []
        where = device or (sharding.context(), tuple(map(_committed, arguments)))
        key = program.key(callbacks), where, target

        def make() -> tuple[Any, Lowering | None, list[Any]]:
            return *self._compile(arguments, device, callbacks), callbacks

        self._compiled, self._lowering, called = make() if cache is None else cache.get(key, make)
        called[:] = callbacks

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def recipe(self) -> XlaRecipe:
        """Return this compilation's stages and kernels. The recipe keeps no executable alive."""
        assert self._target, "XLA's code is kept only if there is a target"
        return XlaRecipe(self._program, self._target, self._lowering)

    def planned_bytes(self) -> int | None:
        """Return the memory that XLA plans to use beyond the inputs, if the device reports it."""
        if (plan := self._compiled.memory_analysis()) is None:
            return None
        return int(plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes)

    def _compile(
        self, arguments: list[Any], device: Any, callbacks: list[Any]
    ) -> tuple[Any, Lowering | None]:
        program, target = self._program, self._target
        jaxpr = program.tagged() if target else program.jaxpr
        jaxpr = _calling_through(jaxpr, callbacks) if callbacks else jaxpr
        # Apple's plugins run a program, but don't show its code.
        lowering = Lowering(program, target) if target and target.kind != "metal" else None
        progress.step("Compiling with XLA")
        start = time.perf_counter()
        lowered = program.trace(jaxpr, arguments, out_shardings=device and _on_one(device)).lower()
        plainly = apart.compiling()(lambda: lowered.compile(program.options))
        compiled = progress.interruptibly(
            partial(lowering.compile, lowered) if lowering else plainly
        )
        self.compile_seconds = time.perf_counter() - start
        return compiled, lowering


def _calling_through(jaxpr: Any, callbacks: list[Any]) -> Any:
    """Make the jaxpr look up each host callback in the list, so a later run can supply its own."""
    positions = {id(callback): at for at, callback in enumerate(callbacks)}

    def indirect(eqn: Any) -> dict[str, Any]:
        if eqn.primitive.name not in CALLBACKS:
            return {}
        at = positions[id(eqn.params["callback"])]
        return {"params": {**eqn.params, "callback": lambda *arrays: callbacks[at](*arrays)}}

    return map_equations(jaxpr, indirect)


def _committed(array: Any) -> Any:
    return getattr(array, "sharding", None), getattr(array, "committed", False)
