"""This module traces a cell with the back end of its framework, and lowers it."""

import contextlib
import importlib

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.model import Trace
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError
from kernelext.worker import lanes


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


def lower(trace: Trace) -> None:
    """Generate the kernels of a trace's shown targets, side by side where that pays."""
    pending = [trace, *trace.beside]
    progress.so_far(trace, tuple(pending))
    # A recipe that lowers in the helper process can say what it is going to ask of it.
    jobs = [getattr(each._recipe, "job", None) for each in pending]
    with lanes.ahead(jobs) as wait_for:
        for at, each in enumerate(pending):
            each.opens_on = "kernels"
            wait_for(at)
            # The graph is still worth showing, and the trace has made a finding of the reason.
            with contextlib.suppress(Unavailable):
                each.kernels  # noqa: B018 - generated now, while the cell shows progress
            each.ready_estimate()  # which may add a finding
            progress.so_far(trace, pending[at + 1 :])
