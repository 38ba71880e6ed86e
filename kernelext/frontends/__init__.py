"""From a Program to its graphs. A front end is a folder named for its framework."""

import importlib

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.frontends.request import Request
from kernelext.model import Trace


def trace(program: Program, request: Request) -> Trace:
    __tracebackhide__ = True
    try:
        name = framework.choose(program, Reach.of(program), request.framework)
        frontend = importlib.import_module(f"kernelext.frontends.{name}")
        result: Trace = frontend.trace(program, request)
    except BaseException as error:
        program.trim_traceback(error)
        raise
    return result
