"""This module reports where JAX's sparse operations turn dense, and what computes a product."""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax

from kernelext.backends.jax.jaxprs import all_equations
from kernelext.backends.jax.xla import stablehlo
from kernelext.backends.jax.xla.lowering import Lowering
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.model import Finding, Origin
from kernelext.targets.table import Target

_SPARSE = re.compile(r"(bcoo|bcsr|coo|csr)_\w+|todense")
_PRODUCT = re.compile(r"\w+_(dot_general|matvec|matmat)")
_LIBRARIES = {"cusparse": "cuSPARSE", "hipsparse": "hipSPARSE", "cpu": "JAX's own CPU kernel"}
_Equations = list[tuple[Any, list[Origin]]]


def equations(program: AbstractProgram) -> _Equations:
    every = all_equations(program.jaxpr) if "jax.experimental.sparse" in sys.modules else ()
    sparse = (eqn for eqn in every if _SPARSE.fullmatch(eqn.primitive.name))
    return [(eqn, program.tags.occurrences[program.tags.of(eqn)]) for eqn in sparse]


def densified(sparse: _Equations) -> Iterator[Finding]:
    for eqn, origins in sparse:
        name = eqn.primitive.name
        stored, result = eqn.invars[0].aval.size, eqn.outvars[0].aval
        if name.endswith("todense"):
            message = f"{name} turns {stored:,} stored values into a dense {_described(result)}."
            yield Finding.about("densifies", origins, message)
        elif name == "bcoo_dot_general_sampled" and (whole := _whole_product(eqn)) is not None:
            kept = f"to keep {result.size:,} values"
            message = f"{name} computes a dense {_described(whole)}, {kept}."
            yield Finding.about("densifies", origins, message)


def products(
    sparse: _Equations, lowered: Lowering, program: AbstractProgram, target: Target
) -> Iterator[Finding]:
    """Yield what each product was lowered to, which varies by target, setting, dtype and axes."""
    # What no output needs, such as a gradient's forward pass, isn't lowered.
    live = set().union(*stablehlo.read(lowered.stablehlo, program.tags).links.values())
    libraries = {
        origin: call.name
        for call in lowered.custom_calls
        if re.search("sparse|csr|coo", call.name)
        for origin in program.tags.origins(call.scope)
    }
    for eqn, origins in sparse:
        name = eqn.primitive.name
        if not _PRODUCT.fullmatch(name) or live.isdisjoint(origins):
            continue
        if call := next(filter(None, map(libraries.get, origins)), None):
            library = _LIBRARIES.get(call.partition("_")[0], "a library")
            yield Finding.about(
                "library", origins, f"On {target.name}, {name} gets {library} ({call})."
            )
        else:
            message = f"On {target.name}, {name} gets the generic fallback: a gather and a scatter."
            yield Finding.about(
                "fallback", origins, message + _way_to_the_library(name, program, target)
            )


def _way_to_the_library(name: str, program: AbstractProgram, target: Target) -> str:
    if target.kind not in ("cuda", "rocm"):
        return ""
    library = _LIBRARIES["cusparse" if target.kind == "cuda" else "hipsparse"]
    needs = f" {library} needs a sorted, unbatched matrix of a 32- or 64-bit float or complex type"
    is_off = name.startswith("b") and not program.settings["jax_bcoo_cusparse_lowering"]
    return needs + ", and `jax_bcoo_cusparse_lowering`, which is off" * is_off + "."


def _whole_product(eqn: Any) -> Any:
    """Return the type of the dense product that JAX's implementation samples from, if any."""
    implementation = functools.partial(eqn.primitive.impl, **eqn.params)
    inner = jax.make_jaxpr(implementation)(*(var.aval for var in eqn.invars)).eqns
    made = (each.outvars[0].aval for each in inner if each.primitive.name == "dot_general")
    return next((aval for aval in made if aval.size > eqn.outvars[0].aval.size), None)


def _described(aval: Any) -> str:
    shape = ", ".join(map(str, aval.shape))
    return f"{aval.dtype}[{shape}] of {aval.size * aval.dtype.itemsize:,} bytes"
