"""This module walks the object graph, and labels each object as the user would."""

import collections
import dataclasses
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelext.cell import function_caches, holders, kinds, labels, long_containers, syntax
from kernelext.cell.arrays import array_types
from kernelext.cell.labels import Step
from kernelext.support.errors import UsageError
from kernelext.support.garbage import uncollected
from kernelext.support.users_code import is_users, is_users_module

MOST_OBJECTS = 2_000_000  # that are walked one by one
_INTERNAL = ("torch._", "torch.fx", "jax._src", "jaxlib")
_TRANSPARENT: Any = (dict, list, set, tuple, collections.deque, types.CellType, types.MethodType)
_TRANSPARENT += (threading.local,)
_PLAIN = (collections.OrderedDict, dict, set, list)
_BARE = (*_PLAIN, tuple)
_VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # how nn.Module stores its attributes
# What these attributes hold takes its owner's label, as in a compiled module or a Flax variable.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_raw_value")
BY_NAME = {"globals", "eval", "exec"}  # with these, code can use a name that it computes


class Found(NamedTuple):
    label: str
    value: Any


class _Traits(NamedTuple):
    """These are the facts that a walk needs about a class, and works out only once."""

    package: str | None  # the package, if this is an array class
    is_optimizer: bool
    is_outside: bool


class Walk:
    """A Walk follows references from roots. It runs none of the user's code, even a property."""

    def __init__(self, through_code: bool = True) -> None:
        """Without `through_code`, the walk skips classes, modules and functions' globals."""
        self._through_code = through_code
        self._held: list[tuple[holders.Holder, str, Step]] = []
        self.arrays: dict[str, dict[int, Found]] = {p: {} for p in ("torch", "jax", "numpy")}
        self.objects: dict[int, Found] = {}  # everything else that was walked
        self.opaque: list[Found] = []  # the objects whose contents the walk couldn't see
        self.outside: list[Found] = []  # those that stand for the outside world
        self.caches: dict[int, Any] = {}  # a copy of each of the user's `lru_cache`s, by its id
        self.holders: list[holders.Holder] = []
        self._empties = holders.Empties([])
        self._batches: list[holders.Batch] = [self._empties]
        self._picked: dict[int, long_containers.Picked] = {}
        self._partly: dict[int, Callable[[], None]] = {}  # each walks the rest of a picked one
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
        self.writes: set[str] = set()  # what it assigns to, as in `GlobalNames.writes`
        self.is_reflective = False  # whether it may use a global whose name it computes
        self.has_optimizer = False
        self._loads: set[str] = set()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Queue the globals that this code of the user's uses. The next `add` walks them."""
        names = syntax.global_names(code)
        self.helpers_use.update(names.loaded, names.stored)
        self._note(names)
        used = self._use(namespace, [*names.loaded, *names.stored])
        module = namespace.get("__name__", "__main__")
        prefix = "" if module.startswith("__") else f"{module}."
        self._later.extend((prefix + name, value, labels.item) for name, value in used)

    @uncollected()
    def add(self, roots: list[Found]) -> None:
        for label, value in roots:
            self._queue.append((label, value, labels.item))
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

    def _note(self, names: syntax.GlobalNames) -> None:
        self.mentions |= names.attributes
        self.strings |= names.strings
        self.writes |= names.writes
        self._loads |= names.loaded.keys()
        self.is_reflective |= not BY_NAME.isdisjoint(names.loaded)

    def _drain(self) -> None:
        while self._queue:
            label, value, step = self._queue.popleft()
            # `model.weight` is a better label than `opt.param_groups[0]['params'][0]`.
            if self._traits(value).is_optimizer:
                self._last.append((label, value, step))
                self.has_optimizer = True
            else:
                self._visit(label, value, step)

    def _traits(self, value: Any) -> _Traits:
        kind = type(value)
        if id(kind) not in self._known:
            package = next((p for p, each in self._types.items() if issubclass(kind, each)), None)
            is_optimizer = any(base.__name__ == "Optimizer" for base in kind.__mro__)
            self._known[id(kind)] = _Traits(package, is_optimizer, kinds.is_outside(kind))
        return self._known[id(kind)]

    def _visit(self, label: str, value: Any, step: Step) -> None:
        kind = type(value)
        if id(value) in self._partly:  # another path leads to it, so any item may be used
            self._partly.pop(id(value))()
        if kind in kinds.ATOMS or id(value) in self.objects or id(value) in self._globals:
            return
        traits = self._traits(value)
        if package := traits.package:
            if id(value) not in self.arrays[package]:
                self.arrays[package][id(value)] = Found(label, value)
                if package == "torch":
                    self._tensor(label, value)
                elif package == "numpy" and value.dtype == object:
                    self._hold(holders.ObjectArray(value), label, labels.item)
            return
        self.objects[id(value)] = Found(label, value)
        if issubclass(kind, types.ModuleType):
            if self._through_code and is_users_module(vars(value).get("__name__")):
                self._modules.append(Found(label, value))
        elif issubclass(kind, type):
            self._class(value)
        elif kind is types.FunctionType:
            self._function(label, value)
        elif traits.is_outside:
            self.outside.append(Found(label, value))
        elif kind in weakref.ProxyTypes:
            self._behind_proxy(label, value)
        else:
            self._contents(label, value, step)
            if kind not in _BARE or getattr(value, "__dict__", None):
                self._instance(label, value)

    def _hold(self, holder: holders.Holder, label: str, step: Step) -> None:
        self.holders.append(holder)
        self._held.append((holder, label, step))
        if isinstance(holder, holders.Ordered) and len(holder.saved) > long_containers.LONG:
            holder.followed = []
            self._follow_long(label, holder.owner, *holder.columns(), step, holder.followed)
        else:
            self._follow(label, holder.items(), step)

    def _follow_long(
        self,
        label: str,
        owner: Any,
        keys: Sequence[Any],
        values: Sequence[Any],
        step: Step,
        followed: list[int],
    ) -> None:
        def follow(positions: list[int]) -> None:
            if len(self.objects) + len(self._queue) + len(positions) > MOST_OBJECTS:
                raise UsageError(
                    f"With `{label}`, this cell reaches over {MOST_OBJECTS:,} objects that aren't "
                    "plain data. Nothing was changed. Take what it needs in an earlier cell."
                )
            followed[:] = sorted({*followed, *positions})
            self._follow(label, ((keys[at], values[at]) for at in positions), step)

        def follow_all() -> None:
            found = long_containers.sort_out(values)
            self._batches += found.batches
            self._queue.extend((kind.__name__, kind, labels.item) for kind in found.classes)
            follow(found.positions)

        if id(owner) in self._picked:
            follow(self._picked[id(owner)].positions(owner))
            self._partly[id(owner)] = follow_all
        else:
            follow_all()

    def _follow(self, label: str, items: Iterable[tuple[Any, Any]], step: Step) -> None:
        for key, value in items:
            if type(value) in _PLAIN and not value and not getattr(value, "__dict__", None):
                self._empties.containers.append(value)
            elif kinds.is_atom(value):
                continue
            elif step is labels.attribute and key in MODULE_TABLES:
                self._queue.appendleft((label, value, labels.attribute))
            elif step is labels.attribute and key in _WRAPPED:
                self._queue.appendleft((label, value, labels.item))
            else:
                self._queue.append((labels.bounded(step(label, key)), value, labels.item))

    def _contents(self, label: str, value: Any, step: Step) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            is_record = kind not in _BARE and dataclasses.is_dataclass(kind)  # a model's output
            self._hold(holders.Entries(value), label, labels.attribute if is_record else step)
            keys = (
                [] if kinds.ATOMS.issuperset(map(type, dict.keys(value))) else [*dict.keys(value)]
            )
            self._last.extend((f"a key of {label}", key, labels.item) for key in keys)
        elif issubclass(kind, list | collections.deque):
            self._hold(holders.Elements(value), label, labels.item)
        elif issubclass(kind, set):
            self._hold(holders.Members(value), label, labels.member)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self._follow(label, zip(value._fields, value, strict=False), labels.attribute)
        elif kind is tuple and len(value) > long_containers.LONG:
            self._follow_long(label, value, range(len(value)), value, labels.item, [])
        elif issubclass(kind, tuple | frozenset):
            self._follow(label, enumerate(value), labels.item)
        elif issubclass(kind, functools.partial):
            self._hold(holders.PartialArguments(value), label, labels.attribute)
            self._follow(
                label, [("func", value.func), ("keywords", value.keywords)], labels.attribute
            )
        elif kind is types.CellType:
            self._hold(holders.Slots(value, _CELL), label, labels.same)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._queue.append((f"{label}.__self__", value.__self__, labels.item))
            self._queue.append((label, getattr(value, "__func__", None), labels.item))
        elif issubclass(kind, staticmethod | classmethod | property):
            parts = ("__func__", "fget", "fset")
            self._queue.extend((label, getattr(value, part, None), labels.item) for part in parts)
        elif issubclass(kind, weakref.ref):
            self._later.append((f"{label}()", weakref.ref.__call__(value), labels.item))
        elif issubclass(kind, _VIEWS) or kinds.is_over_sequence(value):
            self._later.extend((label, whole, labels.item) for whole in gc.get_referents(value))
        elif issubclass(kind, threading.local):
            attributes = threading.local.__getattribute__(value, "__dict__")  # this thread's
            self._hold(holders.Entries(attributes), label, labels.attribute)
        elif function_caches.is_users_cache(value):
            copy = self.caches[id(value)] = function_caches.copy(value)
            self._later.append((f"{label}(...)", function_caches.entries(copy), labels.same))

    def _behind_proxy(self, label: str, proxy: Any) -> None:
        try:
            self._queue.append((label, proxy.__sizeof__.__self__, labels.item))
        except (ReferenceError, AttributeError):  # it is gone, or it is a class
            return

    def _instance(self, label: str, value: Any) -> None:
        kind = type(value)
        if kinds.is_opaque_iterator(value):
            self.opaque.append(Found(label, value))
            return
        attributes = kinds.instance_dict(value)
        is_data = "_modules" in attributes or dataclasses.is_dataclass(kind)
        if str(kind.__module__).startswith(_INTERNAL) and not is_data:
            # This is a framework's wrapper, such as jax.jit's. Only the functions inside matter.
            self.opaque.append(Found(label, value))
            self._follow(
                label, [kv for kv in attributes.items() if callable(kv[1])], labels.attribute
            )
            return
        is_wrapper = any(base is Mapping or base is collections.UserList for base in kind.__mro__)
        step = (
            labels.mapping_attribute
            if is_wrapper and not issubclass(kind, dict)
            else labels.attribute
        )
        if kind.__dictoffset__:
            self._hold(holders.Entries(attributes), label, step)
        if descriptors := kinds.slots(kind):
            self._hold(holders.Slots(value, descriptors), label, step)
        if not (kind.__dictoffset__ or descriptors or issubclass(kind, _TRANSPARENT)):
            self.opaque.append(Found(label, value))
        self._queue.append((kind.__name__, kind, labels.item))

    def _tensor(self, label: str, tensor: Any) -> None:
        self._hold(holders.Entries(vars(tensor)), label, labels.attribute)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._last.append((f"{label}.grad", tensor.grad, labels.item))

    def _class(self, kind: type) -> None:
        if self._through_code and is_users_module(kind.__module__):
            self._hold(holders.ClassAttributes(kind), kind.__name__, labels.attribute)
            self._queue.extend((base.__name__, base, labels.item) for base in kind.__bases__)
        elif self._through_code and kinds.is_made_at_run_time(kind):
            self.holders.append(holders.ClassAttributes(kind))

    def _follow_modules(self) -> bool:
        """Queue the attributes of the user's modules that any code seen so far mentions."""
        for label, module in self._modules:
            known = self._globals.get(id(vars(module)))
            names = self.mentions & vars(module).keys() - (known.used.keys() if known else set())
            used = self._use(vars(module), sorted(names))
            self._later.extend((f"{label}.{name}", value, labels.item) for name, value in used)
        return bool(self._later)

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        users = is_users(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._queue.append((name, cell, labels.item))
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(holders.Slots(function, _DEFAULTS), label, labels.attribute)
        if users or vars(function):
            self._hold(holders.Entries(vars(function)), label, labels.attribute)
        if users and self._through_code:
            self.add_code(code, function.__globals__)

    def _use(self, namespace: dict[str, Any], names: list[str]) -> list[tuple[str, Any]]:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = holders.Globals(namespace)
            self.holders.append(self._globals[id(namespace)])
        self._globals[id(namespace)].used.update(dict.fromkeys(names))
        return [(name, namespace[name]) for name in names if name in namespace]


_CELL = {"cell_contents": vars(types.CellType)["cell_contents"]}
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}
