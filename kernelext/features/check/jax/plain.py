"""This module runs a JAX cell as it is written, on copies, for a check's reference."""

import contextlib
import io
from typing import Any

import jax

from kernelext.backends.jax import pallas, staging, user_caches
from kernelext.backends.jax.capture import arrays_in, unless_ref
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched


def run(program: Program, request: Request, cpu: Any, has_kernels: bool) -> dict[str, Any]:
    """Return the cell's outputs, and what it has stored or changed, labelled as in a trace."""
    reach = Reach.of(program)
    function = program.for_inspection(request.returns, reach.helpers_use, unless_ref)
    with (
        untouched(reach) as snapshot,
        user_caches.apart(),  # or a jitted function of the user's would keep one of the copies
        pallas.interpreting() if has_kernels else contextlib.nullcontext(),
        jax.default_device(cpu),
        jax.default_matmul_precision("highest"),
        contextlib.redirect_stdout(io.StringIO()),  # the cell has printed while it was traced
    ):
        snapshot.save_values()
        copies = {id(value): _copy(value, cpu) for value in staging.living_arrays(reach)}
        reach.replace(copies)
        found = dict(arrays_in(function(*program.arguments(function)), copies))
        found |= {f"new {label}": new for label, new in reach.newcomers().arrays["jax"].values()}
        for key, copy in copies.items():
            if isinstance(copy, jax.Ref):
                found[f"{reach.arrays['jax'][key].label} (in place)"] = copy[...]
        jax.effects_barrier()
    return {label: value for label, value in found.items() if staging.is_alive(value)}


def _copy(value: Any, cpu: Any) -> Any:
    """Copy an array, since the cell may donate it or write to it."""
    is_ref = isinstance(value, jax.Ref)
    copy = jax.device_put(value[...] if is_ref else value, cpu, may_alias=False)
    return jax.new_ref(copy) if is_ref else copy
