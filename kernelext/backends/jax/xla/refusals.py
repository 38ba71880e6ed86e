"""This module finds what a target would refuse to run, mostly from the errors of JAX and XLA."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kernelext.backends.jax.jaxprs import PALLAS, all_equations
from kernelext.backends.jax.xla.lowering import platform_of
from kernelext.backends.jax.xla.program import EXPORTED, AbstractProgram
from kernelext.model import Finding
from kernelext.targets.table import Target


def foreseen(program: AbstractProgram, target: Target) -> Iterator[Finding]:
    """Yield a finding for each call that is compiled here, though the target would refuse it."""
    platform, card = platform_of(target), target.card
    predates_ampere = target.kind == "cuda" and card and card.capability < (8, 0)
    for eqn in all_equations(program.jaxpr):
        name = eqn.primitive.name
        if name == EXPORTED and platform not in (exported := eqn.params["exported"]).platforms:
            if jax.export.DisabledSafetyCheck.platform() in exported.disabled_safety_checks:
                continue
            message = (
                f"`{exported.fun_name}` was exported for {' and '.join(exported.platforms)}, so "
                f"JAX would refuse it on {platform}. It is compiled here all the same. Export it "
                f"with platforms={[*exported.platforms, platform]}."
            )
            yield _refusal(program, eqn, message)
        elif name.startswith("dot_product_attention_") and predates_ampere:
            message = "cuDNN's attention needs sm_80 or later. Use implementation='xla'."
            yield _refusal(program, eqn, message)


def in_error(error: str, program: AbstractProgram, target: Target) -> Iterator[Finding]:
    """Yield a finding if lowering or compiling failed because of what the target lacks."""
    is_cause: Callable[[Any], bool]
    # Apple's plugins bring rules of their own.
    if (rule := re.search(r"primitive '(\w+)' not found", error)) and target.kind != "metal":
        message = f"JAX has no `{rule[1]}` for {target.name}. Compute it another way."
        is_cause = lambda eqn: eqn.primitive.name.removesuffix("_wrapper") == rule[1]  # noqa: E731
    elif algorithm := re.search(r"Unsupported algorithm.*ALG_DOT_(\w+)", error):
        message = f"{target.name} has no {algorithm[1]} products. Ask for another `precision`."
        is_cause = lambda eqn: algorithm[1] in str(eqn.params.get("precision"))  # noqa: E731
    elif "Only interpret mode" in error:
        message = f"{target.name} runs a Pallas kernel only with interpret=True."
        is_cause = _is_pallas
    elif re.search("Shared memory size limit exceeded|exceeds available shared memory", error):
        message = f"A kernel needs more shared memory than {target.name} has. Use smaller blocks."
        is_cause = _is_pallas
    else:
        return
    cause = next(filter(is_cause, all_equations(program.jaxpr)), None)
    yield _refusal(program, cause, message)


def _is_pallas(eqn: Any) -> bool:
    return eqn.primitive.name in PALLAS


def _refusal(program: AbstractProgram, eqn: Any, message: str) -> Finding:
    origins = program.tags.occurrences[program.tags.of(eqn)] if eqn else ()
    return Finding.about("unsupported", origins, message)
