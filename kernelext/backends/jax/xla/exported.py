"""This module counts the FLOPs of a `jax.export` function, whose call is one opaque equation."""

import functools
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.backends.jax.xla import hlo, schedule, stablehlo
from kernelext.backends.jax.xla.program import Tags


def flops(eqn: Any) -> int | None:
    """Count the FLOPs in the function's own StableHLO, or return None if some aren't known."""
    exported, avals = eqn.params["exported"], [atom.aval for atom in eqn.invars]
    is_symbolic = not all(isinstance(size, int) for aval in avals for size in aval.shape)
    if exported.nr_devices > 1 or is_symbolic or not hooks.EXPORTED_HLO:
        return None
    call = functools.partial(eqn.primitive.bind, exported=exported)
    lowered = jax.jit(call).trace(*avals).lower(lowering_platforms=exported.platforms[:1])
    computation = hooks.mlir_module_to_xla_computation(stablehlo.static(lowered.as_text()))
    module = hlo.parse(computation.get_hlo_module().to_string(), Tags())
    return schedule.total_flops(module, module.entry)
