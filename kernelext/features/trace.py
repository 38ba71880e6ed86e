"""This module traces a cell with the back end of its framework."""

import importlib

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.model import Trace
from kernelext.support.errors import UsageError


def trace_program(program: Program, request: Request) -> Trace:
    __tracebackhide__ = True
    try:
        is_lazy = request.frontend == "lazy"
        name = framework.choose(program, "torch" if is_lazy else request.frontend)
        if request.eager and name == "jax":
            raise UsageError("--eager is for PyTorch. JAX compiles every operation that it runs.")
        tracer = "features.lazy" if is_lazy else f"backends.{name}.tracing"
        frontend = importlib.import_module(f"kernelext.{tracer}")
        result: Trace = frontend.trace(program, request)
    except BaseException as error:
        program.trim_traceback(error)
        raise
    return result
