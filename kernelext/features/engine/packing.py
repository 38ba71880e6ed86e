"""This module pickles a notebook's values for an engine, and an engine's values for the notebook.

Each value is pickled in its turn by one pickler, so what they share stays shared, and the one
that fails can be named. Arrays' memory stays out of the pickle, and travels as pieces.
"""

import contextlib
import importlib
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from kernelext.cell import syntax
from kernelext.cell.arrays import array_types
from kernelext.cell.framework import TITLES
from kernelext.cell.reach import Found, Reach
from kernelext.features.engine import classes, code, memory, standard
from kernelext.features.engine.memory import Block, Span
from kernelext.features.engine.parcels import Call, Parcel, Unpacker, the_unpacker
from kernelext.features.engine.pieces import Pieces, cut
from kernelext.support.errors import UsageError, first_line

_MODULE_FACTS = ("__name__", "__package__", "__file__")


class Refused(pickle.PicklingError):
    """A value can't travel. The message ends a sentence that starts with its name."""


def frameworks() -> dict[str, Any]:
    """Return the module of this folder for each framework that has been imported."""
    names = (name for name in TITLES if sys.modules.get(name))
    return {name: importlib.import_module(f"{__package__}.{name}") for name in names}


class Packer(cloudpickle.Pickler):
    """A Packer sends installed code by name, and the user's own by value."""

    failure = "can't be pickled"
    advice = ""

    def __init__(self, pieces: Pieces, old: Sequence[Block] = ()) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.pieces, self.blocks = pieces, list(old)
        self.origin = ""  # the machine that these values are leaving, for a later message
        self.named: set[int] = set()  # the ids of the objects that travel by name
        self.rebuilt: set[int] = set()  # and of those that are made anew from their parts
        self.packages: set[str] = set()
        self.lasting: dict[int, Any] = {}  # by id, a key under which the engine reuses an object
        self._frameworks = frameworks().values()
        self._labels: list[str] = []
        self._spans: list[Span] = []
        self._namespaces: dict[int, Call] = {}
        self._last: Any = None

    def add(self, label: str, value: Any) -> None:
        self._labels.append(label)
        try:
            with syntax.at_any_depth():
                self.dump(value)
        except UsageError:
            raise
        except Exception as error:  # a class's own `__getstate__` may raise anything
            why = str(error) if isinstance(error, Refused) else f"{first_line(error).rstrip('.')}."
            raise UsageError(
                f"{self.describe(self._last, label)} {self.failure}. {why} "
                f"Nothing was changed. {self.advice}".strip()
            ) from None

    def parcel(self) -> Parcel:
        layout, new = memory.lay_out(self._spans, self.blocks, self.pieces)
        self.blocks += new
        self.clear_memo()  # which holds this packer, and so would keep its arrays for a while
        return Parcel(tuple(self._labels), cut(self._file.getvalue(), self.pieces), layout)

    def place(self, span: Span) -> Call:
        """Return what arrives as the block that holds this span, and the offset in it."""
        self._spans.append(span)
        return Call(Unpacker.place, (self, len(self._spans) - 1))

    def variables(self) -> list[Found]:
        """Return the values from which a failing one can be named."""
        return []

    def path_to(self, value: Any) -> str | None:
        reach = Reach()
        reach.add(self.variables())
        tables = (reach.objects, *(reach.arrays[name] for name in array_types()))
        return next((table[id(value)].label for table in tables if id(value) in table), None)

    def describe(self, value: Any, label: str) -> str:
        kind = type(value).__name__
        path = self.path_to(value)
        return f"`{path}` ({kind})" if path else f"A `{kind}` inside {label}"

    def is_own(self, module: str | None) -> bool:
        """Say whether this module's functions and classes travel by value."""
        return code.is_own_module(sys.modules.get(str(module)))

    def may_name(self, devices: Iterable[Any]) -> bool:
        """Say whether the other machine is expected to have these devices."""
        return True

    def reducer_override(self, value: Any) -> Any:
        if value is self:
            return the_unpacker, ()
        kind = type(value)
        if kind is Call or value is Call:
            return NotImplemented
        self._last = value
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        is_class = issubclass(kind, type)
        name = code.name_of(value) if is_class or (callable(value) and _has_name(value)) else None
        if name and not any(map(self.is_own, (value.__module__, *code.homes(value)))):
            self.named.add(id(value))
            self.packages.add(value.__module__.partition(".")[0])
            for framework in self._frameworks:
                if reduced := framework.by_name(value, name):
                    return reduced
            is_plain = is_class or kind in (types.FunctionType, types.BuiltinFunctionType)
            return NotImplemented if is_plain else (pkgutil.resolve_name, (name,))
        if is_class:
            return self._class(value)
        self.check(value)
        for framework in self._frameworks:
            if reduced := framework.reduce(self, value):
                return reduced
        if kind is types.FunctionType:
            return self._function(value)
        if kind in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            about = value.dtype, value.shape, value.strides, value.flags.writeable
            return memory.array_at, (self.place(Span.of(value)), *about)
        if (name := code.sentinel_name(value)) and not self.is_own(kind.__module__):
            self.named.add(id(value))
            self.packages.add(kind.__module__.partition(".")[0])
            return pkgutil.resolve_name, (name,)
        if reduced := standard.made_anew(value):
            self.rebuilt.add(id(value))
            return reduced
        return standard.mended(value)

    def check(self, value: Any) -> None:
        """Raise `Refused` if a copy of this value would be of no use."""
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
        if is_file and not (value.closed or value is sys.stdout or value is sys.stderr):
            raise Refused("An open file belongs to the machine that opened it.")

    def namespace(self, names: dict[str, Any]) -> Any:
        """Return what arrives as these globals."""
        if id(names) not in self._namespaces:
            facts = {name: names[name] for name in _MODULE_FACTS if name in names}
            self._namespaces[id(names)] = Call(dict, (facts,))
        return self._namespaces[id(names)]

    def globals_for(self, function: types.FunctionType) -> dict[str, Any]:
        """Return the globals that travel with a function of the user's."""
        used = syntax.global_names(function.__code__)
        names = function.__globals__
        return {name: names[name] for name in (*used.loaded, *used.stored) if name in names}

    def _module(self, module: types.ModuleType) -> Any:
        self.named.add(id(module))
        self.packages.add(module.__name__.partition(".")[0])
        return code.module_named, (module.__name__,)

    def _function(self, function: types.FunctionType) -> Any:
        names, source = function.__globals__, function.__code__
        module = names.get("__name__")
        is_installed = getattr(sys.modules.get(str(module)), "__dict__", None) is names
        if is_installed and not self.is_own(module):  # such as a library's closure
            self.packages.add(str(module).partition(".")[0])
            moved = module if source.co_filename == names.get("__file__") else None
            made: Any = (
                Call(code.code_of, (code.marshalled(source), moved)),
                Call(code.globals_of, (module,)),
            )
            used = {}
        else:
            made, used = (source, self.namespace(names)), self.globals_for(function)
        attributes = {name: getattr(function, name) for name in code.ATTRIBUTES}
        state = attributes, dict(vars(function)), used
        return code.function, (*made, function.__closure__), state, None, None, code.fill_function

    def _class(self, kind: type) -> Any:
        is_own = self.is_own(kind.__module__)
        with classes.by_value(kind.__module__) if is_own else contextlib.nullcontext():
            reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:  # It is one of Python's own.
            self.named.add(id(kind))
            return reduced
        found = (framework.registration(kind) for framework in self._frameworks)
        return classes.mended(kind, reduced, next(filter(None, found), None))


def _has_name(value: Any) -> bool:
    """Say whether a callable may have a name of its own, without running a model's code."""
    kind = type(value)
    return kind.__module__ != "__main__" and not hasattr(kind, "__getattr__")
