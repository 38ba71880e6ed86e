"""This module pickles a notebook's values for an engine, and an engine's values for the notebook.

Each value is pickled in its turn by one pickler, so what they share stays shared, and the one
that fails can be named. Arrays' memory stays out of the pickle, and travels as pieces.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from kernelext.cell import function_caches, syntax
from kernelext.cell.arrays import array_types
from kernelext.cell.framework import TITLES
from kernelext.cell.reach import Found, Reach
from kernelext.features.engine import code, memory
from kernelext.features.engine.memory import Block, Layout, Span
from kernelext.features.engine.pieces import Digests, Pieces, cut
from kernelext.support.errors import UsageError, first_line

_READ_FIELDS = ("equinox.", "flax.struct")
_MODULE_FACTS = ("__name__", "__package__", "__file__")


class Refused(pickle.PicklingError):
    """A value can't travel. The message ends a sentence that starts with its name."""


@dataclass(frozen=True, slots=True)
class Call:
    """A Call is pickled so that it arrives as the result of `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclass(frozen=True)
class Parcel:
    labels: tuple[str, ...]  # of the values, in their order
    body: Digests
    layout: Layout

    @property
    def digests(self) -> list[bytes]:
        arrays = (name for block in self.layout.shipped for name in block.digests)
        return list(dict.fromkeys([*self.body, *arrays]))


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
            return _unpacker, ()
        kind = type(value)
        if kind is Call or value is Call:
            return NotImplemented
        self._last = value
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        is_class = issubclass(kind, type)
        name = code.name_of(value) if is_class or (callable(value) and _has_name(value)) else None
        if name and not self.is_own(value.__module__):
            self.named.add(id(value))
            self.packages.add(value.__module__.partition(".")[0])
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
        if reduced := self._made_anew(value):
            self.rebuilt.add(id(value))
            return reduced
        return _exception(value) if issubclass(kind, BaseException) else NotImplemented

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
        with self._by_value(kind.__module__):
            reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:  # one of Python's own
            self.named.add(id(kind))
            return reduced
        make, arguments, contents, _, _, fill = reduced
        if "__slots__" in vars(kind) and not issubclass(kind, enum.Enum):
            arguments[3]["__slots__"] = vars(kind)["__slots__"]  # these can't be added later
        bases = (str(base.__module__) for base in kind.__mro__)
        if dataclasses.is_dataclass(kind) and any(b.startswith(_READ_FIELDS) for b in bases):
            arguments[3].update(_fields_of(kind))
        found = (framework.registration(kind) for framework in self._frameworks)
        state = fill, contents, set(vars(kind)), next(filter(None, found), None)
        return make, arguments, state, None, None, code.fill_class

    @contextlib.contextmanager
    def _by_value(self, module: str) -> Iterator[None]:
        is_needed = (
            self.is_own(module) and module not in cloudpickle.list_registry_pickle_by_value()
        )
        with contextlib.ExitStack() as stack:
            if is_needed:
                cloudpickle.register_pickle_by_value(sys.modules[module])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[module])
            yield

    def _made_anew(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            return code.code_of, (code.marshalled(value),)
        if kind is types.CellType:
            return code.empty_cell, (), code.cell_contents(value), None, None, code.fill_cell
        if kind is functools.cached_property:  # which holds a lock
            return kind, (value.func,), {"attrname": value.attrname}
        if issubclass(kind, io.IOBase) and value.closed:  # what `with open(...) as file` leaves
            return _closed_file, ()
        if kind is weakref.ref:
            return _weak, (value(),)
        if kind is functools._lru_cache_wrapper:
            # A bounded cache has no way to take entries, so its copy has no bound.
            entries, about = dict(function_caches.entries(value)), value.cache_parameters()
            made = value.__wrapped__, about["typed"], None if entries else about["maxsize"]
            return code.cache, made, entries or None, None, None, code.fill_cache
        if value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        return (get_ipython, ()) if issubclass(kind, InteractiveShell) else None


class Unpacker(pickle.Unpickler):
    """An Unpacker reads a Parcel. `known` has the objects that its sender referred to by number."""

    def __init__(
        self, parcel: Parcel, pieces: Pieces, old: Sequence[Block] = (), known: Sequence[Any] = ()
    ) -> None:
        super().__init__(io.BytesIO(b"".join(pieces[name] for name in parcel.body)))
        self.parcel, self.known = parcel, known
        self.blocks = [*old, *(each.arrive(pieces) for each in parcel.layout.shipped)]
        self.namespaces: list[
            Any
        ] = []  # the modules, or plain dictionaries, for the user's globals
        self.reused: set[int] = set()  # the ids of the objects that an earlier run left
        self.devices: set[Any] = set()  # those that the parcel names

    def values(self, where: str, advice: str = "") -> list[Any]:
        found = []
        for label in self.parcel.labels:
            try:
                with syntax.at_any_depth():
                    found.append(self.load())
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(
                    f"{label[0].upper()}{label[1:]} can't be rebuilt {where}. "
                    f"{first_line(error).rstrip('.')}. Nothing was changed. {advice}".strip()
                ) from None
        self.memo.clear()  # as in `Packer.parcel`
        return found

    def place(self, number: int) -> tuple[Block, int]:
        block, offset = self.parcel.layout.places[number]
        return self.blocks[block], offset

    def globals_at(self, number: int) -> dict[str, Any]:
        found = self.namespaces[number]
        return found if isinstance(found, dict) else vars(found)

    def module_at(self, number: int) -> Any:
        return self.namespaces[number]

    def persistent_load(self, number: int) -> Any:
        return self.known[number]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda: self) if found is _unpacker else found


def _unpacker() -> None:
    """This name stands for the Unpacker that is reading it."""


def _has_name(value: Any) -> bool:
    """Say whether a callable may have a name of its own, without running a model's code."""
    kind = type(value)
    return kind.__module__ != "__main__" and not hasattr(kind, "__getattr__")


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _weak(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _exception(error: BaseException) -> Any:
    """Pickle would call the class with `args`, which an `__init__` of its own may not take."""
    kind = type(error)
    has_own_init = isinstance(kind.__init__, types.FunctionType)
    if not has_own_init or kind.__reduce__ is not BaseException.__reduce__:
        return NotImplemented
    return _new_exception, (kind, error.args), vars(error)


def _new_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def _fields_of(kind: Any) -> dict[str, Any]:
    """Equinox and Flax read a class's fields as it is made. cloudpickle adds them only later."""
    made = {}
    for each in dataclasses.fields(kind):
        flags = {key: value for key, value in each.metadata.items() if type(value) is bool}
        made[each.name] = Call(_field, (flags, each.init))
    return made | {"__annotations__": dict.fromkeys(made, object)}


def _field(metadata: dict[str, bool], init: bool) -> Any:
    return dataclasses.field(metadata=metadata, init=init, kw_only=True)
