"""`%op` builds an operator's page from the installed framework."""

import ast
import importlib
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from IPython.core.getipython import get_ipython

from kernelext.cell import framework
from kernelext.cell.program import Program, from_call
from kernelext.features.op import catalogue, names
from kernelext.model.op import Index, Op
from kernelext.support.errors import UsageError

# A call such as `%op lax.cumsum(x)` may use these names without importing them.
_UNDERSTOOD = {"aten": ("torch", "ops.aten"), "lax": ("jax", "lax")}


def op(what: Any = None, /, *args: Any, text: bool = False) -> Any:
    """Return the page for a name, an operator or the call `what(*args)`, or else the index."""
    result: Op | Index | None
    if args:
        result = of_call(from_call(what, args))
    elif what is None:
        result = Index(catalogue.entries(notebook()))
    elif isinstance(what, str):
        result = names.page(what.strip(), notebook())
    else:
        result = names.of_object(what, notebook()) or _of_function(what)
    result.as_text = text
    return result


def notebook() -> Mapping[str, Any]:
    """Return the user's variables, among which there may be JAX primitives."""
    shell = get_ipython()
    return dict(shell.user_ns if shell else vars(sys.modules["__main__"]))


def of_call(program: Program) -> Op:
    """Return the page of the operator that an expression calls, with that call as its sample."""
    __tracebackhide__ = True
    statement = program.body[0]
    if len(program.body) > 1 or not isinstance(statement, ast.Expr):
        raise UsageError("%op takes a name or one expression: %op lax.cumsum(x, axis=0)")
    called = ""
    if program.callee:
        called = getattr(getattr(program.callee, "func", program.callee), "__name__", "")
    elif isinstance(statement.value, ast.Call):
        called = ast.unparse(statement.value.func)
    for name in set(program.undefined) & _UNDERSTOOD.keys():
        package, path = _UNDERSTOOD[name]
        if framework.is_installed(package):
            program.local[name] = attrgetter(path)(importlib.import_module(package))
    try:
        call = importlib.import_module(f"kernelext.features.op.{framework.choose(program)}.call")
        return call.page(program, called)
    except BaseException as error:
        program.trim_traceback(error)
        raise


def _of_function(function: Any) -> Op:
    """Look up a framework's function by its name. Any other is called, with no arguments."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if package in framework.TITLES and hasattr(function, "__name__"):
        is_numpy = "numpy" in function.__module__
        return names.page(f"{'jnp' if is_numpy else package}.{function.__name__}", notebook())
    if not callable(function):
        raise UsageError(f"Expected a name or a function, not {type(function).__name__}.")
    return of_call(from_call(function, ()))
