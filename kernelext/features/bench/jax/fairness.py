"""This module finds work that a JAX cell does eagerly and that its compiled form leaves out."""

import ast
import sys
from collections.abc import Iterator

from kernelext.backends.jax.costs import nbytes
from kernelext.backends.jax.groups import cell_line
from kernelext.backends.jax.jaxprs import variables
from kernelext.backends.jax.staging import Staged
from kernelext.cell.program import Program
from kernelext.features.bench.subject import NEGLIGIBLE, UNUSED
from kernelext.model import Finding


def unused(staged: Staged, program: Program) -> Iterator[Finding]:
    jaxpr = staged.jaxpr
    needed = set(variables(jaxpr.outvars))
    dropped = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
        else:
            dropped.append(eqn)
    if sum(map(nbytes, dropped)) > NEGLIGIBLE * sum(map(nbytes, jaxpr.eqns)):
        yield Finding(
            "no_outputs", cell_line(max(dropped, key=nbytes), program), UNUSED.format("XLA")
        )


def numpy_calls(program: Program) -> Iterator[Finding]:
    calls = (n for each in program.body for n in ast.walk(each) if isinstance(n, ast.Call))
    for call in calls:
        root = ast.unparse(call.func).partition(".")[0]
        if program.defines(root) and program.lookup(root) is sys.modules["numpy"]:
            message = (
                "NumPy runs once, as the cell is traced, so only eager's time includes it. Move "
                "this to an earlier cell, or use jax.numpy."
            )
            yield Finding("approximate", call.lineno, message)
            return
