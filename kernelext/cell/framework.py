"""This module decides whether a cell is JAX or PyTorch, and loads that framework's back end."""

import functools
import importlib
import importlib.util
import re
import sys
import types
from pathlib import Path
from typing import Any

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.support.errors import Unavailable, UsageError, at_line

TITLES = {"jax": "JAX", "torch": "PyTorch"}
TESTED = {"jax": ("0.10", "0.12"), "torch": ("2.11", "2.16")}  # the oldest and newest release
_PACKAGES = {"jax": "jax", "jaxlib": "jax", "torch": "torch"}
_MAGICS = {"jax": "%%jaxpr", "torch": "%%fx"}


def is_installed(framework: str) -> bool:
    if framework in sys.modules:
        return sys.modules[framework] is not None
    return importlib.util.find_spec(framework) is not None


def missing(framework: str) -> str:
    title = TITLES[framework]
    return f"{title} isn't installed in this kernel. Get it with: %pip install {framework}"


def backend(framework: str, module: str) -> Any:
    """Import one module of a framework's back end. Code that serves both frameworks calls this."""
    return importlib.import_module(f"kernelext.backends.{framework}.{module}")


def installed_release(framework: str) -> str:
    return f"{framework} {importlib.import_module(framework).__version__}"


def tested_releases(framework: str) -> str:
    return f"kernelext is tested with {framework} {' to '.join(TESTED[framework])}."


def is_between(framework: str, oldest: str, newest: str) -> bool:
    """Say whether the installed release is in this range. Only major and minor numbers count."""
    return _are_in_order(oldest, installed_release(framework), newest)


@functools.cache
def _are_in_order(*versions: str) -> bool:
    low, installed, high = ([*map(int, re.findall(r"\d+", each)[:2])] for each in versions)
    return low <= installed <= high


def note_untested_release(framework: str) -> None:
    if not is_between(framework, *TESTED[framework]):
        release = installed_release(framework)
        _say_once(f"{tested_releases(framework)} This is {release}, so some magics may fail.")


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)


def choose(program: Program, named: str | None = None) -> str:
    """Return the cell's framework, judging by the names that it uses or else by what they reach."""
    if named and not is_installed(named):
        raise Unavailable(missing(named))
    evidence = used_by(program, named)
    if len(evidence) > 1:
        (first, (a, _)), (second, (b, line)) = sorted(evidence.items(), key=lambda e: e[1][1])
        both = f"{TITLES[first]} (`{a}`) and {TITLES[second]} (`{b}`)"
        raise at_line(line, f"this cell uses both {both}. Give each framework its own cell.")
    if not evidence:
        for name in program.undefined:
            program.raise_name_error(name)
        if not (named and Reach.of(program).arrays["numpy"]):
            raise no_arrays(program)
    framework = next(iter(evidence), named)
    assert framework is not None
    if named and framework != named:
        name, line = evidence[framework]
        wrong = f"`{name}` is {TITLES[framework]}, not {TITLES[named]}"
        raise at_line(line, f"{wrong}. Use {_MAGICS[framework]}.")
    if not is_installed(framework):
        raise Unavailable(f"Line {evidence[framework][1]}: {missing(framework)}")
    note_untested_release(framework)
    if framework == "torch":
        _require_working_folder()
    return framework


def _require_working_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise Unavailable(
            "The working folder has been deleted, and PyTorch's compiler needs one. "
            "Go to another with `import os; os.chdir(...)`."
        ) from None


def used_by(program: Program, named: str | None = None) -> dict[str, tuple[str, int]]:
    """Return the frameworks that a cell uses, each with a name that shows it and its line."""
    return _direct(program) or _indirect(program, named)


def no_arrays(program: Program) -> UsageError:
    return at_line(program.body[0].lineno, "this cell uses no JAX or PyTorch arrays.")


def _direct(program: Program) -> dict[str, tuple[str, int]]:
    """Return, for each framework, the first name in the cell that belongs to it, and its line."""
    imports = program.names.imported.items()
    evidence = {_PACKAGES[name]: (name, line) for name, line in imports if name in _PACKAGES}
    # A name that the cell assigns may be left from an earlier run, so it counts later. A mere word
    # of a cell with `eval` or a magic in it may be no variable at all, so it counts last.
    for turn in ((False, False), (False, True), (True, False), (True, True)):
        for name, line in program.reads.items():
            doubts = name not in program.names.loaded, name in program.names.stored
            counts = program.defines(name) and doubts == turn
            if counts and (framework := _framework_of(program.lookup(name))):
                evidence.setdefault(framework, (name, line))
        if evidence:
            break
    return evidence


def _indirect(program: Program, named: str | None) -> dict[str, tuple[str, int]]:
    reach = Reach.of(program)
    labels = {f: next(iter(reach.arrays[f].values())).label for f in TITLES if reach.arrays[f]}
    if not labels:
        for label, value in reach.objects.values():
            if framework := _framework_of(value):
                labels.setdefault(framework, label)
    # A function may import its framework for itself.
    labels = labels or {framework: framework for framework in TITLES if framework in reach.mentions}
    line = program.body[0].lineno
    return {f: (label, line) for f, label in labels.items() if named not in labels or f == named}


def _framework_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        modules = [vars(value).get("__name__")]
    elif issubclass(kind, types.FunctionType | types.BuiltinFunctionType):
        modules = [value.__module__]
    else:
        modules = [base.__module__ for base in (value if issubclass(kind, type) else kind).__mro__]
    # People feed JAX from torch's data loaders, so a loader doesn't make a cell PyTorch.
    packages = (m.partition(".")[0] for m in map(str, modules) if "torch.utils.data" not in m)
    return next((_PACKAGES[package] for package in packages if package in _PACKAGES), None)
