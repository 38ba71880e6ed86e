"""`%%refs` runs a JAX cell on copies, and records a timeline of its Refs."""

from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.model.refs import Refs
from kernelext.support.errors import UsageError


def record(program: Program, request: Request, as_text: bool = False) -> Refs:
    __tracebackhide__ = True
    try:
        if framework.choose(program) != "jax":
            raise UsageError("%%refs follows JAX's Refs, and this cell is PyTorch. Use %%fx.")
        from kernelext.features.refs.recording import record_jax

        return record_jax(program, request, as_text)
    except BaseException as error:
        program.trim_traceback(error)
        raise
