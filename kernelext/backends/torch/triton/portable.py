"""This module pickles a `@triton.jit` function, and all that it uses, for the helper process.

A function travels as its source, so the helper imports none of the user's modules or packages.
"""

import ast
import collections
import enum
import functools
import importlib
import io
import linecache
import pickle
import pkgutil
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kernelext.cell import files
from kernelext.support.errors import UsageError, first_line
from kernelext.support.users_code import is_users_module

_IMPORTED = {"triton", "torch", "numpy", *sys.stdlib_module_names}
OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_ATTRIBUTES = ("__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__")
WRITTEN = "_kernelext_written"  # in a loaded function's globals, this names its Text


class Text(NamedTuple):
    """This is a function's source from `def` on, with the line numbers that the editor shows."""

    name: str
    source: str
    filename: str
    first_line: int

    @classmethod
    def of(cls, jit: Any) -> "Text":
        filename = jit.fn.__code__.co_filename
        above = next(at for at, line in enumerate(jit.raw_src) if line.split()[:1] == ["def"])
        first_line = jit.starting_line_number + above + files.stripped_lines(filename)
        return cls(jit.__name__, jit.src, filename, first_line)

    @property
    def copy_name(self) -> str:
        """Return the file name that the function's copy has in the helper process."""
        return f"{self.name}_{zlib.crc32(f'{self.first_line} {self.source}'.encode()):08x}.py"

    @property
    def lines(self) -> dict[int, str]:
        return dict(enumerate(self.source.rstrip().split("\n"), self.first_line))


def is_jit(value: Any) -> bool:
    """Say whether this is a `@triton.jit` or a `@triton.constexpr_function` function."""
    return any(base.__name__ == "JITCallable" for base in type(value).__mro__)


def jit_of(kernel: Any) -> Any:
    """Return the function beneath any `@triton.autotune` and `@triton.heuristics`."""
    while not is_jit(kernel):
        kernel = kernel.fn
    return kernel


def dumps(value: Any, reference: Callable[[Any], Any] = lambda value: None) -> bytes:
    """Pickle a value. Where `reference` returns something, that is stored for an object."""
    data = io.BytesIO()
    pickler = _Pickler(data)
    pickler.persistent_id = reference  # type: ignore[method-assign]
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        message = f"This kernel uses something that can't be copied. {first_line(error)}"
        raise UsageError(message) from None
    return data.getvalue()


def loads(data: bytes, within: Text | None = None) -> Any:
    """`within` is a text that holds all the functions, whose lines they are then given."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.within = within
    return unpickler.load()


def reached(roots: Iterable[Any]) -> list[Any]:
    """Return the `@triton.jit` functions among these and all that they use, but not Triton's."""
    found, pending, seen = [], collections.deque(roots), dict[int, Any]()
    while pending:
        if id(value := pending.popleft()) in seen:
            continue
        seen[id(value)] = value  # kept, so that its id isn't given to another
        if is_jit(value) and not _is_tritons(value):
            found.append(value)
            pending += scope(value).values()
        elif _is_copied_module(value):
            pending += vars(value).values()
    return found


def scope(jit: Any) -> dict[str, Any]:
    """Return the global and enclosing variables that a function reads."""
    visible, found = jit.get_capture_scope(), dict[str, Any]()
    for path in _paths(jit.src):
        names, value = found, visible
        for name in path:
            if name not in value:
                break
            value = value[name]
            if not _is_copied_module(value):
                # Triton refuses these by name, and they may be very large.
                is_state = hasattr(value, "data_ptr") or hasattr(value, "state_dict")
                names[name] = f"<{type(value).__name__}>" if is_state else value
                break
            names = vars(names.setdefault(name, types.ModuleType(value.__name__)))
            value = vars(value)
    return found


def _is_tritons(jit: Any) -> bool:
    return bool(jit.__module__.startswith("triton.language"))


def _is_copied_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.split(".")[0] not in _IMPORTED


@functools.lru_cache(maxsize=256)
def _paths(source: str) -> list[tuple[str, ...]]:
    """List each dotted name that a function reads and doesn't bind, such as `("tl", "load")`."""
    nodes = list(ast.walk(ast.parse(source)))
    local = {n.arg for n in nodes if isinstance(n, ast.arg)}
    local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    defaults = [n for each in nodes if isinstance(each, ast.arguments) for n in each.defaults]
    local -= {n.id for n in defaults if isinstance(n, ast.Name)}  # as in `BLOCK=BLOCK`
    dotted = (ast.unparse(n).split(".") for n in nodes if isinstance(n, ast.Name | ast.Attribute))
    return sorted({tuple(path) for path in dotted if path[0] not in local})


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_copied_module(value):
            return _module, (value.__name__,), vars(value)
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if is_jit(value):
            if _is_tritons(value):
                return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
            attributes = {name: getattr(value.fn, name) for name in _ATTRIBUTES}
            options = {name: getattr(value, name) for name in OPTIONS if hasattr(value, name)}
            # The scope comes afterwards, as state, because a function may call itself.
            made = (type(value), Text.of(value), attributes, options)
            return _function, made, scope(value), None, None, _fill
        if isinstance(value, types.FunctionType) and is_users_module(value.__module__):
            return _uncallable, (value.__name__,)
        if isinstance(value, type) and is_users_module(value.__module__):
            if isinstance(value, enum.EnumType):
                members: Any = value.__members__
                base = enum.IntEnum if issubclass(value, int) else enum.Enum
                return base, (value.__name__, {name: members[name].value for name in members})
            if fields := getattr(value, "_fields", None):
                return collections.namedtuple, (value.__name__, fields)
            raise pickle.PicklingError(f"`{value.__name__}` is a class of your own.")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    within: Text | None

    def persistent_load(self, stored: Any) -> Any:
        return stored

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, within=self.within) if found is _function else found


def _function(
    kind: Any, text: Text, attributes: dict[str, Any], options: dict[str, Any], within: Text | None
) -> Any:
    file = within or text
    whole = "\n" * (file.first_line - 1) + file.source
    # Triton and Inductor read the source through `inspect`.
    linecache.cache[file.copy_name] = (len(whole), None, whole.splitlines(True), file.copy_name)
    above = whole.count("\n", 0, whole.index(text.source))
    constants = compile("\n" * above + text.source, file.copy_name, "exec").co_consts
    code = next(each for each in constants if getattr(each, "co_name", None) == text.name)
    function = types.FunctionType(code, {"__name__": attributes["__module__"], WRITTEN: text})
    for name, value in attributes.items():
        setattr(function, name, value)
    return kind(function, **options)


def _module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _uncallable(name: str) -> Any:
    """Return a plain function of this name, which Triton refuses just as it would the user's."""
    function = types.FunctionType((lambda: None).__code__, {}, name)
    function.__qualname__, function.__module__ = name, "__main__"
    return function


def _fill(jit: Any, names: dict[str, Any]) -> None:
    jit.fn.__globals__.update(names)
