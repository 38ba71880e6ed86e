"""This module finds every object that a cell can reach, and labels it as the user would."""

import collections
import dataclasses
import functools
import io
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelext.cell import holders, syntax
from kernelext.cell.arrays import array_types
from kernelext.cell.program import Program
from kernelext.support.garbage import uncollected
from kernelext.support.users_code import is_users, is_users_module

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range, slice})
_SCALAR_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_ATOMS |= {np.dtype(code).type for code in _SCALAR_CODES}
# The walk skips these packages' objects, which stand for the outside world or for other threads.
_OUTSIDE = {"IPython", "comm", "ipykernel", "kernelext", "traitlets", "typing", "zmq"}
_OUTSIDE |= {"asyncio", "concurrent", "multiprocessing", "queue", "socket", "subprocess"}
_OUTSIDE |= {"logging", "matplotlib", "tensorboard", "threading", "tqdm", "wandb"}
_INTERNAL = ("torch._", "torch.fx", "jax._src", "jaxlib")
_TRANSPARENT = (dict, list, set, tuple, collections.deque, types.CellType, types.MethodType)
_PLAIN = (collections.OrderedDict, dict, set, list)
_BARE = (*_PLAIN, tuple)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # how nn.Module stores its attributes
# What these attributes hold takes its owner's label, as in a compiled module or a Flax variable.
_WRAPPED = ("_orig_mod", "_raw_value")
_BACKING = ("data", "_dict", "_mapping")  # where a UserDict or a Flax mapping keeps its items


class Found(NamedTuple):
    label: str
    value: Any


class _Traits(NamedTuple):
    """These are the facts that a walk needs about a class, and works out only once."""

    package: str | None  # the package, if this is an array class
    is_optimizer: bool
    is_outside: bool


Step = Callable[[str, Any], str]


def _is_atom(value: Any) -> bool:
    """Say whether a value is immutable and refers to nothing. A dictionary may hold millions."""
    kind = type(value)
    return kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, value)))


def _item(label: str, key: Any) -> str:
    return f"{label}[{key!r}]" if type(key) in _ATOMS or type(key) is tuple else f"{label}[...]"


def _attribute(label: str, key: Any) -> str:
    return f"{label}[{key}]" if str(key).isdigit() else f"{label}.{key}"


def _mapping_attribute(label: str, key: Any) -> str:
    return label if key in _BACKING else _attribute(label, key)


class Reach:
    """A Reach is a walk of the object graph. It runs none of the user's code, even a property."""

    def __init__(self, through_code: bool = True) -> None:
        """Without `through_code`, the walk skips classes, modules and functions' globals."""
        self._through_code = through_code
        self._held: list[tuple[holders.Holder, str, Step]] = []
        self.arrays: dict[str, dict[int, Found]] = {p: {} for p in ("torch", "jax", "numpy")}
        self.objects: dict[int, Found] = {}  # everything else that was walked
        self.opaque: list[Found] = []  # the objects whose contents the walk couldn't see
        self._empties = holders.Empties([])
        self.holders: list[holders.Holder] = [self._empties]
        self.helpers_use: set[str] = set()  # the global names that the user's functions use
        self._globals: dict[int, holders.Globals] = {}
        self._types = array_types()
        self._known: dict[int, _Traits] = {}  # by id, as a metaclass may redefine equality
        # The first path to an array labels it, so the paths that read best are walked first.
        self._queue: collections.deque[tuple[str, Any, Step]] = collections.deque()
        self._later: collections.deque[tuple[str, Any, Step]] = collections.deque()
        self._last: collections.deque[tuple[str, Any, Step]] = collections.deque()
        self._modules: list[Found] = []  # the user's own Python modules
        self.mentions: set[str] = set()  # every name that the user's code mentions
        self.strings: set[str] = set()  # every literal string in it

    @classmethod
    def of(cls, program: Program, also: Iterable[str] = ()) -> "Reach":
        reach = cls()
        reach.mentions |= program.names.attributes
        reach.strings |= program.names.strings
        names = [name for name in [*program.reads, *also] if program.defines(name)]
        reach._use(program.namespace, [name for name in names if name not in program.local])
        reach._use(program.local, names)
        reach.add([Found(name, program.lookup(name)) for name in names])
        return reach

    def values(self, package: str) -> list[Any]:
        """Return the arrays of "torch", "jax" or "numpy" that were found."""
        return [found.value for found in self.arrays[package].values()]

    def afterwards(self, program: Program, result: list[Any]) -> "Reach":
        """Walk again after the cell has run, to find all that may hold an array or `result`."""
        after = Reach.of(program, also=[*program.names.stored, *program.words])
        filled = [Found("a container", each) for each in self._empties.filled()]
        after.add([Found("the cell's value", result), *self.objects.values(), *filled])
        return after

    def newcomers(self) -> "Reach":
        """Walk only what has been put into the objects and containers since the first walk."""
        new = Reach(through_code=False)
        for holder, label, step in self._held:
            new._follow(label, [kv for kv in holder.items() if id(kv[1]) not in self.objects], step)
            new._drain()
        new.add([])
        return new

    @property
    def namespaces(self) -> set[int]:
        return set(self._globals)

    @uncollected()
    def add(self, roots: list[Found]) -> None:
        for label, value in roots:
            self._queue.append((label, value, _item))
            self._drain()
        while self._later or self._follow_modules() or self._last:
            if self._later:
                self._queue.append(self._later.popleft())
            else:
                self._visit(*self._last.popleft())
            self._drain()
        for label, value in reversed(roots):  # an array's own name beats a path to it
            for arrays in self.arrays.values():
                if id(value) in arrays:
                    arrays[id(value)] = Found(label, value)

    def replace(self, stand_ins: dict[int, Any]) -> None:
        """Wherever an object with one of these ids is held, put its stand-in there instead."""
        for holder in self.holders if stand_ins else ():
            items = list(holder.items())
            for key, value in items:
                if (new := substitute(value, stand_ins)) is not value:
                    holder.put(key, new)
            # An optimizer's state is keyed by its parameters.
            if isinstance(holder, holders.Entries) and any(id(k) in stand_ins for k, _ in items):
                holder.refill([(stand_ins.get(id(k), k), v) for k, v in holder.items()])

    def restore(self) -> None:
        for holder in self.holders:
            holder.restore()

    def _drain(self) -> None:
        while self._queue:
            label, value, step = self._queue.popleft()
            # `model.weight` is a better label than `opt.param_groups[0]['params'][0]`.
            if self._traits(value).is_optimizer:
                self._last.append((label, value, step))
            else:
                self._visit(label, value, step)

    def _traits(self, value: Any) -> _Traits:
        kind = type(value)
        if id(kind) not in self._known:
            package = next((p for p, each in self._types.items() if issubclass(kind, each)), None)
            is_optimizer = any(base.__name__ == "Optimizer" for base in kind.__mro__)
            self._known[id(kind)] = _Traits(package, is_optimizer, _is_outside(kind))
        return self._known[id(kind)]

    def _visit(self, label: str, value: Any, step: Step) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self.objects or id(value) in self._globals:
            return
        traits = self._traits(value)
        if package := traits.package:
            if id(value) not in self.arrays[package]:
                self.arrays[package][id(value)] = Found(label, value)
                if package == "torch":
                    self._tensor(label, value)
            return
        self.objects[id(value)] = Found(label, value)
        if issubclass(kind, types.ModuleType):
            if self._through_code and is_users_module(vars(value).get("__name__")):
                self._modules.append(Found(label, value))
        elif issubclass(kind, type):
            self._class(value)
        elif kind is types.FunctionType:
            self._function(label, value)
        elif not traits.is_outside:
            self._contents(label, value, step)
            if kind not in _BARE or getattr(value, "__dict__", None):
                self._instance(label, value)

    def _hold(self, holder: holders.Holder, label: str, step: Step) -> None:
        self.holders.append(holder)
        self._held.append((holder, label, step))
        self._follow(label, holder.items(), step)

    def _follow(self, label: str, items: Iterable[tuple[Any, Any]], step: Step) -> None:
        for key, value in items:
            if type(value) in _PLAIN and not value and not getattr(value, "__dict__", None):
                self._empties.owner.append(value)
            elif _is_atom(value):
                continue
            elif step is _attribute and key in _MODULE_TABLES:
                self._queue.appendleft((label, value, _attribute))
            elif step is _attribute and key in _WRAPPED:
                self._queue.appendleft((label, value, _item))
            else:
                self._queue.append((step(label, key), value, _item))

    def _contents(self, label: str, value: Any, step: Step) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            is_record = kind not in _BARE and dataclasses.is_dataclass(kind)  # a model's output
            self._hold(holders.Entries(value), label, _attribute if is_record else step)
            for key in dict.keys(value):
                if not _is_atom(key):
                    self._last.append((f"a key of {label}", key, _item))
        elif issubclass(kind, list | collections.deque):
            self._hold(holders.Elements(value), label, _item)
        elif issubclass(kind, set):
            self._hold(holders.Members(value), label, lambda label, _: f"a member of {label}")
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self._follow(label, zip(value._fields, value, strict=False), _attribute)
        elif issubclass(kind, tuple | frozenset):
            self._follow(label, enumerate(value), _item)
        elif issubclass(kind, functools.partial):
            self._hold(holders.PartialArguments(value), label, _attribute)
            self._follow(label, [("func", value.func), ("keywords", value.keywords)], _attribute)
        elif kind is types.CellType:
            self._hold(holders.Slots(value, _CELL), label, lambda label, _: label)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._queue.append((f"{label}.__self__", value.__self__, _item))
            self._queue.append((label, getattr(value, "__func__", None), _item))
        elif issubclass(kind, staticmethod | classmethod | property):
            parts = ("__func__", "fget", "fset")
            self._queue.extend((label, getattr(value, part, None), _item) for part in parts)

    def _instance(self, label: str, value: Any) -> None:
        kind = type(value)
        if is_opaque_iterator(value):
            self.opaque.append(Found(label, value))
            return
        attributes = _instance_dict(value)
        is_data = "_modules" in attributes or dataclasses.is_dataclass(kind)
        if str(kind.__module__).startswith(_INTERNAL) and not is_data:
            # This is a framework's wrapper, such as jax.jit's. Only the functions inside matter.
            self.opaque.append(Found(label, value))
            self._follow(label, [kv for kv in attributes.items() if callable(kv[1])], _attribute)
            return
        is_wrapper = any(base is Mapping or base is collections.UserList for base in kind.__mro__)
        step = _mapping_attribute if is_wrapper and not issubclass(kind, dict) else _attribute
        if kind.__dictoffset__:
            self._hold(holders.Entries(attributes), label, step)
        if descriptors := _slots(kind):
            self._hold(holders.Slots(value, descriptors), label, step)
        if not (kind.__dictoffset__ or descriptors or issubclass(kind, _TRANSPARENT)):
            self.opaque.append(Found(label, value))
        self._queue.append((kind.__name__, kind, _item))

    def _tensor(self, label: str, tensor: Any) -> None:
        self._hold(holders.Entries(vars(tensor)), label, _attribute)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._last.append((f"{label}.grad", tensor.grad, _item))

    def _class(self, kind: type) -> None:
        if self._through_code and is_users_module(kind.__module__):
            self._hold(holders.ClassAttributes(kind), kind.__name__, _attribute)
            self._queue.extend((base.__name__, base, _item) for base in kind.__bases__)

    def _follow_modules(self) -> bool:
        """Queue the attributes of the user's modules that any code seen so far mentions."""
        for label, module in self._modules:
            known = self._globals.get(id(vars(module)))
            names = self.mentions & vars(module).keys() - (known.used.keys() if known else set())
            used = self._use(vars(module), sorted(names))
            self._later.extend((f"{label}.{name}", value, _item) for name, value in used)
        return bool(self._later)

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        users = is_users(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._queue.append((name, cell, _item))
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(holders.Slots(function, _DEFAULTS), label, _attribute)
        if users or vars(function):
            self._hold(holders.Entries(vars(function)), label, _attribute)
        if users and self._through_code:
            names = syntax.global_names(code)
            self.helpers_use.update(names.loaded, names.stored)
            self.mentions |= names.attributes
            self.strings |= names.strings
            used = self._use(function.__globals__, [*names.loaded, *names.stored])
            module = function.__globals__.get("__name__", "__main__")
            prefix = "" if module.startswith("__") else f"{module}."
            self._later.extend((prefix + name, value, _item) for name, value in used)

    def _use(self, namespace: dict[str, Any], names: list[str]) -> list[tuple[str, Any]]:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = holders.Globals(namespace)
            self.holders.append(self._globals[id(namespace)])
        self._globals[id(namespace)].used.update(dict.fromkeys(names))
        return [(name, namespace[name]) for name in names if name in namespace]


_CELL = {"cell_contents": vars(types.CellType)["cell_contents"]}
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}


def substitute(value: Any, stand_ins: dict[int, Any]) -> Any:
    """Return the value's stand-in, or else the value. A tuple that holds one is rebuilt."""
    if id(value) in stand_ins:
        return stand_ins[id(value)]
    if issubclass(type(value), tuple):
        items = [substitute(item, stand_ins) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            named = hasattr(value, "_fields") and hasattr(value, "_make")
            return value._make(items) if named else type(value)(items)
    return value


def is_opaque_iterator(value: Any) -> bool:
    """Say whether this is a library's iterator, whose position can't be saved and restored."""
    kind = type(value)
    is_walked_iterator = issubclass(kind, Iterator) and not _is_outside(kind)
    return is_walked_iterator and not is_users_module(kind.__module__)


def _instance_dict(value: Any) -> dict[str, Any]:
    has_dict = type(value).__dictoffset__
    attributes = object.__getattribute__(value, "__dict__") if has_dict else {}
    return attributes if isinstance(attributes, dict) else {}


def _is_outside(kind: type) -> bool:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return issubclass(kind, io.IOBase) or any(
        package in _OUTSIDE and (package != "typing" or index == 0)  # Generic is a common base
        for index, package in enumerate(packages)
    )


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
