"""This module lends an engine to one cell, and leaves it as it was."""

import builtins
import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from IPython.core.getipython import get_ipython

from kernelext.cell import files
from kernelext.cell.framework import TITLES
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import untouched
from kernelext.features.engine import settings
from kernelext.features.engine.changes import NOT_THE_USERS
from kernelext.features.engine.sending import Scope, Task, release_of
from kernelext.model import Finding
from kernelext.support.caches import Recent
from kernelext.support.errors import Unavailable

# Compiled code belongs to the dictionary that held its globals, so each is kept, empty.
_modules: Recent[types.ModuleType] = Recent(1024)


def compare_releases(task: Task, host: str) -> tuple[Finding, ...]:
    """Import what the cell uses. Raise if that can't work, and else say what differs."""
    importlib.invalidate_caches()
    for name, theirs in task.releases.items():
        if sys.modules.get(name) is None and (
            name in sys.modules or not importlib.util.find_spec(name)
        ):
            raise Unavailable(
                f"The cell uses `{name}`{f' {theirs}' * bool(theirs)}, which isn't installed "
                "there. Install it in the engine's environment. Nothing was changed."
            )
    differing = []
    for name, theirs in task.releases.items():
        importlib.import_module(name)
        if (ours := release_of(name)) and theirs and ours != theirs:
            if name in TITLES and ours.split(".")[:2] != theirs.split(".")[:2]:
                raise Unavailable(
                    f"The engine has {name} {ours}, and the notebook has {theirs}. Its objects "
                    "can't travel between releases, so install the same on both machines. "
                    "Nothing was changed."
                )
            differing.append(f"{name} {ours} (the notebook has {theirs})")
    for name in task.submodules:
        with contextlib.suppress(ImportError):  # a cell that does use it then says so itself
            importlib.import_module(name)
    message = f"{host} has {' and '.join(differing)}, so results may differ from a local run's."
    return (Finding("release", None, message),) if differing else ()


@contextlib.contextmanager
def furnished(task: Task) -> Iterator[list[Any]]:
    """Yield a module or a dictionary for each of the notebook's namespaces that the cell uses."""
    for filename, source in task.sources.items():
        files.adopt(filename, *source)
    with contextlib.ExitStack() as stack:
        stack.enter_context(untouched(Reach()))
        used = task.releases.keys() & TITLES.keys()
        stack.callback(settings.write, settings.read(used, leaving=True))
        taken: set[str] = set()
        yield [_namespace(scope, taken, stack) for scope in task.scopes]


@contextlib.contextmanager
def as_the_shells(program: Program) -> Iterator[None]:
    """Have a line magic, such as `%time`, see the cell's variables and not the engine's."""
    shell: Any = get_ipython()
    usual, shell.user_ns = shell.user_ns, program.namespace
    try:
        with shell.builtin_trap:
            yield
    finally:
        shell.user_ns = usual


def _namespace(scope: Scope, taken: set[str], stack: contextlib.ExitStack) -> Any:
    name = scope.facts["__name__"]
    if not scope.is_module or name in taken:
        return dict(scope.facts)
    taken.add(name)
    module = _modules.get(name, lambda: types.ModuleType(name))
    vars(module).update(scope.facts, __builtins__=vars(builtins))
    stack.callback(_put_back, name, sys.modules.get(name), module)
    sys.modules[name] = module
    return module


def _put_back(name: str, before: types.ModuleType | None, module: types.ModuleType) -> None:
    if before is None:
        sys.modules.pop(name, None)
    else:
        sys.modules[name] = before
    for variable in [each for each in vars(module) if not NOT_THE_USERS.fullmatch(each)]:
        del vars(module)[variable]
