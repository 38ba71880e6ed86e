"""This module describes the user's code to another process, and rebuilds it there.

cloudpickle would give each function globals and closure cells of its own, and no file name. Here
they stay shared, as a cell that assigns to them needs, and lines can still be shown.
"""

import builtins
import dis
import functools
import importlib
import importlib.util
import linecache
import marshal
import pkgutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelext.cell import files, kinds, syntax
from kernelext.support.caches import Recent
from kernelext.support.users_code import is_users

ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)
# Dynamo recognizes a function by its code object.
_codes: Recent[types.CodeType] = Recent(4096)


def is_own_module(module: Any) -> bool:
    """Say whether a module is the user's own Python, which the other machine needn't have."""
    if not isinstance(module, types.ModuleType):
        return False
    name, file = vars(module).get("__name__"), vars(module).get("__file__")
    if name == "__main__":
        return True
    top = sys.modules.get(str(name).partition(".")[0], module)
    if top is not module and not is_own_module(top):
        return False
    if file is None:  # it may be a folder with no `__init__.py`
        return any(_is_own_file(f"{each}/__init__.py") for each in vars(module).get("__path__", ()))
    return _is_own_file(str(file))


@functools.lru_cache(maxsize=4096)
def _is_own_file(file: str) -> bool:
    """A package that is installed outside `site-packages` has a `.dist-info` beside it."""
    path = Path(file)
    top = path.parent if path.name == "__init__.py" else path
    return path.suffix == ".py" and is_users(file) and not any(top.parent.glob("*.dist-info"))


def name_of(value: Any) -> str | None:
    """Return the name under which this very object can be imported, such as "jax.nn:relu"."""
    module, path = (getattr(value, name, None) for name in ("__module__", "__qualname__"))
    if not (isinstance(module, str) and isinstance(path, str) and module in sys.modules):
        return None
    found: Any = sys.modules[module]
    for name in path.split("."):
        found = getattr(found, name, None)
    return f"{module}:{path}" if found is value else None


def homes(value: Any) -> Iterator[str | None]:
    """Yield the module in which a function was written, and likewise for each that it wraps.

    `__module__` doesn't say, because `functools.wraps` copies it.
    """
    seen = set()
    while type(value) is types.FunctionType and value not in seen:
        seen.add(value)
        yield value.__globals__.get("__name__")
        value = getattr(value, "__wrapped__", None)


def sentinel_name(value: Any) -> str | None:
    """Return the name of an object such as `dataclasses.MISSING`, which has only its identity."""
    kind = type(value)
    if kind.__bases__ != (object,) or not kind.__dictoffset__ or kinds.instance_dict(value):
        return None
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return next((f"{kind.__module__}:{name}" for name in names if names[name] is value), None)


def imports(code: types.CodeType, package: str | None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each module that some code imports, with the names that it takes from it."""
    for block in syntax.code_tree(code) if syntax.global_names(code).imported else ():
        ops = [op for op in dis.get_instructions(block) if op.opname != "EXTENDED_ARG"]
        for level, names, op in zip(ops, ops[1:], ops[2:], strict=False):
            if op.opname == "IMPORT_NAME" and (package or not level.argval):
                name = importlib.util.resolve_name("." * level.argval + op.argval, package)
                yield name, names.argval or ()


def import_if_own(name: str, taken: tuple[str, ...]) -> None:
    """Import a module of the user's that a cell imports, so that it can be sent."""
    top = name.partition(".")[0]
    if top in sys.modules:
        is_own = is_own_module(sys.modules[top])
    else:
        importlib.invalidate_caches()
        spec = importlib.util.find_spec(top)
        is_own = bool(spec and spec.origin and _is_own_file(spec.origin))
    if is_own:
        __import__(name, fromlist=taken)


def marshalled(code: types.CodeType) -> bytes:
    return marshal.dumps(code, 2)  # later formats vary with the objects' reference counts


def code_of(data: bytes, module: str | None = None) -> types.CodeType:
    """`module` is an installed one that the code is from, whose file has another path here."""

    def moved(code: types.CodeType, filename: str) -> types.CodeType:
        inner = (moved(c, filename) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        return code.replace(co_filename=filename, co_consts=tuple(inner))

    def load() -> types.CodeType:
        code: types.CodeType = marshal.loads(data)
        return moved(code, globals_of(module)["__file__"]) if module else code

    return _codes.get((data, module), load)


def globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def module_named(name: str) -> Any:
    return sys.modules.get(name) or pkgutil.resolve_name(name)


def function(code: types.CodeType, namespace: dict[str, Any], closure: Any) -> Any:
    namespace.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, namespace, closure=closure)


def fill_function(made: Any, state: tuple[dict[str, Any], ...]) -> None:
    attributes, own, names = state
    for name, value in attributes.items():
        setattr(made, name, value)
    vars(made).update(own)
    made.__globals__.update(names)


def source_of(filename: str) -> tuple[str, int | None, int]:
    """Return what `files.adopt` needs to show a file or cell of this process in another."""
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    return text, files.cell_number(filename), files.stripped_lines(filename)
