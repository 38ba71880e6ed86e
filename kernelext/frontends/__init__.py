"""From a Program to its graphs. Each front end is a folder."""

import importlib

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.frontends.request import Request
from kernelext.model import Trace


def trace(program: Program, request: Request) -> Trace:
    __tracebackhide__ = True
    try:
        is_lazy = request.frontend == "lazy"
        name = framework.choose(program, "torch" if is_lazy else request.frontend)
        frontend = importlib.import_module(f"kernelext.frontends.{request.frontend or name}")
        result: Trace = frontend.trace(program, request)
    except BaseException as error:
        program.trim_traceback(error)
        raise
    return result
