"""This module runs Pallas kernels on the CPU, in Pallas's own interpreter."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import PALLAS, ClosedJaxpr, all_equations
from kernelext.backends.jax.xla.program import map_equations
from kernelext.support import progress
from kernelext.support.errors import Unavailable, first_line


def has_kernels(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in PALLAS for eqn in all_equations(jaxpr))


def interpreted(jaxpr: Any) -> Any:
    """Return the jaxpr as it would be if each kernel had been given `interpret=True`."""

    def changes(eqn: Any) -> dict[str, Any]:
        is_for_device = eqn.primitive.name == "pallas_call" and not eqn.params["interpret"]
        return {"params": eqn.params | {"interpret": True}} if is_for_device else {}

    return map_equations(jaxpr, changes) if has_kernels(jaxpr) else jaxpr


def interpreting() -> contextlib.AbstractContextManager[Any]:
    """Give `interpret=True` to each kernel that this thread calls during the block."""
    bind, thread = hooks.pallas_call_p.bind, threading.get_ident()

    def forced(*operands: Any, interpret: Any, **params: Any) -> Any:
        return bind(*operands, interpret=interpret or threading.get_ident() == thread, **params)

    return hooks.PALLAS.adding("pallas_call_p", "bind", forced)


def with_own_lines() -> contextlib.AbstractContextManager[None]:
    """Let a kernel keep its lines. JAX gives all of a custom backward pass the forward call's."""

    def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
        state = hooks.source_state
        outer, state.context = state.context, hooks.new_source_info()
        try:
            return original(*args, **kwargs)
        finally:
            state.context = outer

    return hooks.KERNEL_LINES.wrapping({"trace_kernel": trace})


def evaluate(jaxpr: Any, arguments: Sequence[Any], seconds: float = 120) -> list[Any]:
    """Run a jaxpr and its kernels. An interrupt, or the time running out, ends all its loops."""
    deadline, stopped = time.monotonic() + seconds, threading.Event()

    def goes_on(going: Any) -> Any:
        if time.monotonic() > deadline:
            stopped.set()
        return np.asarray(going) & (not stopped.is_set())

    cpu = jax.devices("cpu")[0]
    try:
        stoppable = _stoppable(jaxpr, goes_on)
        arguments = jax.device_put(list(arguments), cpu)
        function = jax.jit(lambda *each: jax.core.eval_jaxpr(stoppable, (), *each))
        with jax.default_device(cpu):
            lowered = function.lower(*arguments)
        run = lambda: jax.block_until_ready(lowered.compile()(*arguments))  # noqa: E731
        outputs = progress.interruptibly(run)
        if stopped.is_set():
            raise Unavailable(
                f"Pallas's interpreter hadn't finished after {seconds:.0f} s. Use smaller inputs."
            )
    except Unavailable:
        raise
    except Exception as error:  # it has no one class for what it lacks
        raise Unavailable(f"Pallas's interpreter can't run it. {first_line(error)}") from error
    finally:
        stopped.set()
    return list(outputs)


def _stoppable(jaxpr: Any, goes_on: Callable[[Any], Any]) -> Any:
    """Replace each kernel by the interpreter's loop, and have each `while` ask before it turns."""

    def changes(eqn: Any) -> dict[str, Any]:
        params = dict(eqn.params)
        if eqn.primitive.name == "pallas_call" and params.pop("interpret") in (True, False):
            loop = functools.partial(hooks.pallas_call_hlo_interpret, **params)
            call = jax.make_jaxpr(jax.jit(loop))(*(atom.aval for atom in eqn.invars)).eqns[-1]
            changed = call.params | {"jaxpr": within(call.params["jaxpr"])}
            return {"primitive": call.primitive, "params": changed, "effects": call.effects}
        if eqn.primitive.name != "while":
            return {}
        test = params["cond_jaxpr"]

        def asking(*carry: Any) -> Any:
            (going,) = jax.core.eval_jaxpr(test.jaxpr, test.consts, *carry)
            return [jax.pure_callback(goes_on, jax.ShapeDtypeStruct(going.shape, bool), going)]

        asks = jax.make_jaxpr(asking)(*test.in_avals)
        return {"params": params | {"cond_jaxpr": asks, "body_jaxpr": within(params["body_jaxpr"])}}

    def within(closed: Any) -> Any:
        return ClosedJaxpr(_stoppable(closed.jaxpr, goes_on), closed.consts)

    return map_equations(jaxpr, changes)
