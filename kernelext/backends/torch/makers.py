"""This module reads a cell's code to see whether it may make a tensor or a layer with no device.

It errs towards yes: a wrong yes costs some time, and a wrong no leaves a tensor on the host.
"""

import ast
import functools
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell.files import span
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.syntax import at_any_depth
from kernelext.support.users_code import is_users, is_users_module

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@at_any_depth()
def may_make(program: Program, reach: Reach) -> bool:
    """Say whether the user's code may build a layer, or make a call such as `ones(4)`."""
    factories = {*map(id, hooks._device_constructors()), id(torch.get_default_device)}
    reader = _Reader(factories)
    constructors = set()  # a layer's own `__init__` runs only if some code names its class
    for label, value in reach.objects.values():
        if _is_layer(value):
            constructors.add(id(vars(value).get("__init__")))
        # A class that has its own name for a label was reached through an instance or a global.
        is_held = _is_layer(value) and label not in (value.__name__, "__class__")
        if is_held or id(value) in reader.factories:
            return True
    if program.reflective or program.star_imports:
        return True
    if reader.finds(ast.Module(program.body, []), program.namespace | program.local):
        return True
    for key, (_, value) in reach.objects.items():
        is_function = type(value) is types.FunctionType and key not in constructors
        if is_function and is_users(value.__code__.co_filename):
            trees = _trees(value.__code__)
            if not trees or any(reader.finds(tree, _scope(value)) for tree in trees):
                return True
    return False


class _Reader:
    def __init__(self, factories: set[int]) -> None:
        self.factories = factories

    def finds(self, tree: ast.AST, scope: dict[str, Any]) -> bool:
        nodes = list(ast.walk(tree))
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        harmless = {each for node in nodes for each in _harmless(node, parameters)}
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and _is_new_import(node, scope):
                return True
            if isinstance(node, ast.Name | ast.Attribute) and node not in harmless:
                value = _lookup(node, scope)
                if id(value) in self.factories or _is_layer(value) or self._has_layers(value):
                    return True
        return False

    def _has_layers(self, value: Any) -> bool:
        """Say whether this is code from a package of models, such as `AutoModel` or `resnet18`."""
        if issubclass(type(value), types.ModuleType):
            name = vars(value).get("__name__")
        elif issubclass(type(value), type | types.FunctionType):
            name = value.__module__
        else:
            return False
        package = str(name).partition(".")[0]
        if package in ("torch", "numpy") or package in sys.stdlib_module_names:
            return name == "torch.hub"
        return not is_users_module(name) and package in self._packages

    @functools.cached_property
    def _packages(self) -> set[str]:
        kinds = [torch.nn.Module]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        return {str(kind.__module__).partition(".")[0] for kind in kinds}


def _is_layer(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, torch.nn.Module)


def _harmless(node: ast.AST, parameters: set[str]) -> Iterator[ast.AST]:
    """Yield the parts of a node that may name a factory or a layer, and yet leave none behind."""
    if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
        yield from ast.walk(node.annotation)
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "super"):
        yield from (each for argument in node.args for each in ast.walk(argument))
    elif isinstance(node, ast.Call):
        for device in (keyword.value for keyword in node.keywords if keyword.arg == "device"):
            if ast.unparse(device) not in ("None", *parameters):  # a parameter may be None too
                yield node.func


def _is_new_import(node: ast.Import | ast.ImportFrom, scope: dict[str, Any]) -> bool:
    """Say whether this binds a name that can't be looked up until the code runs."""
    return any(
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        not in sys.stdlib_module_names
        and (alias.asname or alias.name).partition(".")[0] not in scope
        for alias in node.names
    )


def _lookup(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _lookup(node.value, scope)
        return vars(owner).get(node.attr) if issubclass(type(owner), types.ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _scope(function: types.FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # which is empty
            scope[name] = cell.cell_contents
    return scope


def _trees(code: types.CodeType) -> list[ast.AST]:
    functions = _functions("".join(linecache.getlines(code.co_filename)))
    return functions.get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Return a file's functions by name and first line. One that was edited since has none."""
    found: dict[tuple[str, int], list[ast.AST]] = {}
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return found
    for node in nodes:
        if isinstance(node, _FUNCTIONS):
            found.setdefault((getattr(node, "name", "<lambda>"), span(node).start), []).append(node)
    return found
