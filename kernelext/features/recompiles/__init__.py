"""`%%recompiles` runs a cell as it is, while it listens to the frameworks' compilers."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from kernelext.backends.compile_log import Log, Remark
from kernelext.backends.hooks import MissingHook
from kernelext.cell import framework
from kernelext.cell.program import Program
from kernelext.features.recompiles import causes
from kernelext.features.recompiles.imports import once_imported
from kernelext.model.recompiles import Recompiles

_FRAMEWORKS = {"jax": "jax", "torch._dynamo": "torch"}  # by the module that holds the compiler


def run(program: Program, deliver: Callable[[Recompiles], None], text: bool = False) -> Any:
    """Run the cell and return its value. `deliver` gets the report, even if the cell raises."""
    __tracebackhide__ = True
    log, stopped_by, start = Log(), None, time.perf_counter()
    listeners = contextlib.ExitStack()
    missing: dict[str, Remark] = {}  # by framework, why its listener couldn't start

    def listen(module: str) -> None:
        name = _FRAMEWORKS[module]
        with log.shielded():
            framework.note_untested_release(name)
            try:
                listener = framework.backend(name, "recompiles.listener")
                listeners.enter_context(listener.listening(log))
            except MissingHook as error:
                missing[name] = Remark("missing_hook", (), str(error))

    try:
        with listeners, once_imported(_FRAMEWORKS, listen):
            start = time.perf_counter()
            return program.execute()
    except BaseException as error:
        stopped_by = type(error).__name__
        program.trim_traceback(error)
        raise
    finally:
        seconds = time.perf_counter() - start
        if missing:  # a framework that is imported, but that the cell doesn't use, is no loss
            log.remarks += [missing[name] for name in framework.used_by(program) if name in missing]
        report = causes.report(program, log, seconds, stopped_by)
        report.as_text = text
        deliver(report)
