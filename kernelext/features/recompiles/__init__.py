"""`%%recompiles`: runs a cell as it is, while listening to the frameworks' compilers."""

import __future__

import ast
import contextlib
import importlib
import time
from collections.abc import Callable
from typing import Any

from kernelext.backends.compile_log import Log
from kernelext.cell.program import Program
from kernelext.features.recompiles import causes
from kernelext.features.recompiles.imports import once_imported
from kernelext.model.recompiles import Recompiles

_LISTENERS = {"jax": "jax", "torch._dynamo": "torch"}


def run(program: Program, deliver: Callable[[Recompiles], None], text: bool = False) -> Any:
    """The cell's value. `deliver` gets the report, also if the cell raises."""
    __tracebackhide__ = True
    log, stopped_by, start = Log(), None, time.perf_counter()
    try:
        with contextlib.ExitStack() as hooks:

            def listen(module: str) -> None:
                with log.shielded():
                    listener = importlib.import_module(
                        f"kernelext.backends.{_LISTENERS[module]}.recompiles.listener"
                    )
                    hooks.enter_context(listener.listening(log))

            hooks.enter_context(once_imported(_LISTENERS, listen))
            start = time.perf_counter()
            return _execute(program)
    except BaseException as error:
        stopped_by = type(error).__name__
        program.trim_traceback(error)
        raise
    finally:
        report = causes.report(program, log, time.perf_counter() - start, stopped_by)
        report.as_text = text
        deliver(report)


def _execute(program: Program) -> Any:
    __tracebackhide__ = True
    if program.local:
        function = program.for_running()
        return function(*program.arguments(function))
    # As a module, so that `locals()`, `exec` and annotations mean what they do in a plain cell.
    body, last = program.body, program.body[-1]
    if program.star_imports:
        exec(program.star_imports, program.namespace)
    statements = ast.Module(body[:-1] if isinstance(last, ast.Expr) else body, [])
    future = __future__.annotations.compiler_flag
    flags = program.star_imports.co_flags & future if program.star_imports else 0
    exec(compile(statements, program.filename, "exec", flags), program.namespace)
    if isinstance(last, ast.Expr):
        value = compile(ast.Expression(last.value), program.filename, "eval", flags)
        return eval(value, program.namespace)
    return None
