"""This module builds the page for a JAX call that the user wrote."""

import ast

import jax

from kernelext.backends.jax.capture import capture
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.features.op.jax import registry, stages
from kernelext.features.op.jax.page import at_once, build, default_platform
from kernelext.model import Finding, Stage
from kernelext.model.op import Op
from kernelext.support.errors import UsageError

# jax.numpy puts these around the operation that was asked for.
_GLUE = {"jit", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stage", "copy"}


def page(program: Program, called: str) -> Op:
    __tracebackhide__ = True
    staged, findings = capture(program, Request())
    bound = [eqn.primitive for eqn in registry.equations(staged.jaxpr)]
    if not bound:
        raise UsageError("This calls no primitive. Give %op a call: %op lax.cumsum(x, axis=0)")
    name = called.rpartition(".")[2]
    primitive = max(reversed(bound), key=lambda p: (p.name == name, p.name not in _GLUE))
    avals = [var.aval for var in staged.jaxpr.invars]
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))
        for aval in avals
    ]
    platform = default_platform()

    def compute(stage: str) -> Stage:
        if stage == "jaxpr":
            return stages.printed(stage, staged.jaxpr)
        # Every transformation applies to a function that makes its own Refs.
        return stages.compute(stage, staged.evaluate_purely, shapes, platform)

    comments = [
        f"# {found.label}: {aval.str_short(short_dtypes=True)}"
        for found, aval in zip(staged.inputs, avals, strict=True)
    ]
    code = "\n".join([*comments, ast.unparse(program.body[0])])
    with untouched(Reach.of(program)):  # derivative and lowering rules may be the user's code
        result = build(primitive, at_once(compute), code, platform)
    result.own_call = True
    result.findings = tuple(finding for finding in findings if finding.kind != "no_outputs")
    if others := sorted({p.name for p in bound} - {primitive.name, "jit"}):
        message = f"This also calls {', '.join(others)}. The stages show all of it."
        result.findings += (Finding("several", None, message),)
    return result
