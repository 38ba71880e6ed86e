"""This module finds what a cell did to the engine's copies, as steps for the originals."""

import collections
import functools
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelext.cell import holders, kinds
from kernelext.cell.reach import Found
from kernelext.features.engine.memory import Block
from kernelext.features.engine.packing import Packer, frameworks
from kernelext.features.engine.parcels import Parcel, Unpacker
from kernelext.features.engine.pieces import Pieces, cut
from kernelext.features.engine.sending import Contents

# Dynamo keeps globals beside the user's, such as `__compiled_fn_1`, and its code needs them.
NOT_THE_USERS = re.compile(r"__(?![a-zA-Z]+$).+|.*_\d{6,}_c\d+")
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_CONTAINERS: dict[Any, type[holders.Holder]] = {
    dict: holders.Entries,
    list | collections.deque: holders.Elements,
    set: holders.Members,
}
_FUNCTION = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}
_CELL = {"cell_contents": vars(types.CellType)["cell_contents"]}


class Step(NamedTuple):
    """The notebook calls `function(target, *arguments)`, where `target` is its own object."""

    function: Callable[..., object]
    target: Any
    arguments: tuple[Any, ...]


class Returner(Packer):
    """A Returner packs on the engine. What came from the notebook goes back as a number."""

    failure = "can't be brought back from the engine"
    advice = "If the notebook doesn't need it, `del` it at the end of the cell."

    def __init__(self, watch: "Watch", pieces: Pieces, old: list[Block]) -> None:
        super().__init__(pieces, old)
        self.origin = f"on {watch.host}"
        self._watch, self._numbers = watch, watch.numbers

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def is_own(self, module: str | None) -> bool:
        return module in self._watch.modules

    def may_name(self, devices: Iterable[Any]) -> bool:
        return self._watch.devices.issuperset(devices)

    def namespace(self, names: dict[str, Any]) -> Any:
        return names if id(names) in self._numbers else super().namespace(names)

    def globals_for(self, function: types.FunctionType) -> dict[str, Any]:
        return {} if id(function.__globals__) in self._numbers else super().globals_for(function)

    def variables(self) -> list[Found]:
        return self._watch.variables()


class Watch:
    """A Watch remembers the state of all that arrived, and later lists what differs."""

    def __init__(self, arrival: Unpacker, contents: Contents, host: str) -> None:
        self.host, self.value = host, None
        self.blocks, self.devices = arrival.blocks, arrival.devices
        self.replaced: list[Any] = []  # changed objects that can't be updated, and so go back anew
        self.swapped: dict[int, Any] = {}  # those of them that a variable or a container holds
        self._shipped, self._local = arrival.parcel.layout.shipped, contents.program.local
        self._namespaces = [arrival.globals_at(at) for at in range(len(arrival.namespaces))]
        self._contents = contents
        self.modules = {each.__name__ for each in arrival.namespaces if not isinstance(each, dict)}
        known = [*self._namespaces, *contents.objects]
        self.numbers = {id(each): at for at, each in enumerate(known)}
        self._globals = [holders.Globals(names) for names in self._namespaces]
        self._holders: list[tuple[Any, str, holders.Holder]] = []
        self._states: dict[Any, list[tuple[Any, Any]]] = {}  # by framework
        self._plain: dict[type, list[Any]] = {dict: [], list: [], set: []}
        self._signed: dict[int, tuple[Any, Any]] = {}  # objects that pickle in their own way
        self._tuples: list[Any] = []

    def begin(self) -> None:
        """Remember every object's state. Only `%%run_on` needs that."""
        modules = frameworks().values()
        for at, value in enumerate(self._contents.objects):
            kind: Any = type(value)
            if kind in self._plain:
                self._plain[kind].append(value)
                continue
            framework = next((each for each in modules if each.is_followed(value)), None)
            if framework:
                state = framework.state(value, self.signature)
                self._states.setdefault(framework, []).append((value, state))
            elif at in self._contents.rebuilt and kind is not types.CellType:
                continue
            elif issubclass(kind, tuple | frozenset):
                self._tuples.append(value)
                continue
            elif not _is_transparent(kind):
                self._signed[id(value)] = value, self._signed_parts(value)
                continue
            self._holders += [(value, *each) for each in _holders_of(value).items()]
        self._batches = [holders.Batch(each) for each in self._plain.values()]
        self._classes = [(value, type(value)) for value in self._contents.objects]

    def variables(self) -> list[Found]:
        pairs = [pair for names in (self._local, *self._namespaces) for pair in names.items()]
        named = [Found(*pair) for pair in pairs if not NOT_THE_USERS.fullmatch(pair[0])]
        return [*named, Found("the cell's value", self.value)]

    def signature(self, value: Any) -> Parcel:
        """Return something that is equal for equal contents, down to the notebook's objects."""
        packer = Returner(self, {}, [])
        packer.add("a value of the cell", value)
        return packer.parcel()

    def writes(self, pieces: Pieces) -> list[tuple[int, int, bytes]]:
        """List each piece of the arrays' memory that has changed, by its block and its place."""
        return [
            (number, at, name)
            for number, (block, sent) in enumerate(zip(self.blocks, self._shipped, strict=True))
            if sent.is_mutable and block.spans[0].is_intact
            for at, name in enumerate(cut(block.read(), pieces))
            if name != sent.digests[at]
        ]

    def steps(self, packer: Returner) -> Iterator[tuple[str, Step]]:
        """Yield each change, with words for what it changes."""
        within = "an object that the cell changed"
        updated = self._of_signed()
        stale = set(map(id, self.replaced))
        holder: holders.Holder
        for holder in self._globals:
            for name in self._changed(holder, stale):
                if name in self._contents.program.names.stored or not NOT_THE_USERS.fullmatch(name):
                    yield f"`{name}`", _update(holder.owner, "globals", holder, [name])
        yield from ((within, step) for step in updated)
        for value, kind in self._classes:
            if type(value) is not kind:
                yield within, Step(_set_class, value, (type(value),))
        for framework, states in self._states.items():
            yield from ((within, Step(*s)) for s in framework.steps(packer, states, self.signature))
        changed = {id(each.owner): each.owner for b in self._batches for each in b.changed()}
        for value in itertools.chain(*self._plain.values()) if stale else changed.values():
            holder = _holders_of(value)["items"]
            if self._changed(holder, stale) or id(value) in changed:
                yield within, Step(_refill, value, (holder.read(),))
        for value, part, holder in self._holders:
            keys = self._changed(holder, stale)
            if part == "items" and keys:
                yield within, Step(_refill, value, (holder.read(),))
            elif keys := [key for key in keys if key and not _is_pythons(part, key)]:
                yield within, _update(value, part, holder, keys)

    def _changed(self, holder: holders.Holder, stale: set[int]) -> list[Any]:
        """Return the keys that the cell changed, and those that hold an object that is replaced."""
        is_globals = isinstance(holder, holders.Globals)  # Its own methods leave out some names.
        keys = holders.Holder.changed(holder) if is_globals else holder.changed()
        pairs = holder.owner.items() if is_globals else holder.items()
        for key, value in pairs if stale else ():
            if id(value) in stale or id(key) in stale:
                keys.append(key)
                self.swapped[id(value)] = value
        return keys

    def _of_signed(self) -> list[Step]:
        """Update each object through its `__setstate__`. One that has none must be replaced."""
        while True:
            steps, stale = [], []
            for value, (made, state, names) in self._signed.values():
                made_now, state_now, names_now = self._signed_parts(value)
                if made_now == made and state_now == state:
                    continue
                new = _reduced(value)[1]
                if made_now == made and (hasattr(type(value), "__setstate__") or type(new) is dict):
                    steps.append(Step(_set_state, value, (new, names - names_now)))
                else:
                    stale.append(value)
            gone = set(map(id, self.replaced))
            holding = (t for t in self._tuples if not gone.isdisjoint(map(id, t))) if gone else ()
            stale += [each for each in holding if id(each) not in gone]
            if not stale:
                return steps
            for value in stale:
                self.replaced.append(value)
                self.numbers.pop(id(value), None)
                self._signed.pop(id(value), None)

    def _signed_parts(self, value: Any) -> tuple[Any, Any, set[str]]:
        made, state = _reduced(value)
        names = state.keys() & kinds.instance_dict(value).keys() if type(state) is dict else set()
        return self.signature(made), None if state is None else self.signature(state), names


def _reduced(value: Any) -> tuple[Any, Any]:
    """Return what pickle would make an object from, and the state that it would then give it."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return (value.shape, value.strides, value.dtype, value.ctypes.data), None
    reduce = Packer.dispatch_table.get(kind)
    reduced = reduce(value) if reduce else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return reduced, None
    make, arguments, state, *rest = (*reduced, None, None, None)[:5]
    return (make, arguments, [list(each or ()) for each in rest]), state


@functools.lru_cache(maxsize=1024)
def _is_transparent(kind: type) -> bool:
    """Say whether an object's attributes and items are all of its state."""
    known = (type, types.FunctionType, types.CellType, types.SimpleNamespace, *_CONTAINERS)
    if any(issubclass(kind, each) for each in known):
        return True
    is_default = all(getattr(kind, name, None) is getattr(object, name, None) for name in _PICKLING)
    has_attributes = kind.__dictoffset__ or kinds.slots(kind)
    return bool(is_default and has_attributes and kind not in Packer.dispatch_table)


def _holder_class(kind: type) -> Any:
    return next((make for base, make in _CONTAINERS.items() if issubclass(kind, base)), None)


def _holders_of(value: Any) -> dict[str, holders.Holder]:
    kind = type(value)
    if issubclass(kind, type):
        return {"class": holders.ClassAttributes(value)}
    make = _holder_class(kind)
    found = {"items": make(value)} if make else {}
    if kind.__dictoffset__:
        found["attributes"] = holders.Entries(kinds.instance_dict(value))
    if slots := {types.FunctionType: _FUNCTION, types.CellType: _CELL}.get(kind, kinds.slots(kind)):
        found["slots"] = holders.Slots(value, slots)
    return found


def _is_pythons(part: str, key: Any) -> bool:
    """Python itself adds attributes to a class, such as `__slotnames__`."""
    return part == "class" and key.startswith(("__", "_abc_"))


def _update(target: Any, part: str, holder: holders.Holder, keys: list[Any]) -> Step:
    now = holder.owner if part in ("globals", "attributes") else holder.read()
    wanted = set(keys)
    values = {key: now[key] for key in now if key in wanted}
    return Step(_assign, target, (part, values, wanted - values.keys()))


def _assign(target: Any, part: str, values: dict[Any, Any], deleted: set[Any]) -> None:
    if part in ("globals", "attributes"):
        names = target if part == "globals" else kinds.instance_dict(target)
        names.update(values)
        for key in deleted:
            names.pop(key, None)
        return
    holder = _holders_of(target)[part]
    for key, value in values.items():
        holder.put(key, value)
    for key in deleted & holder.saved.keys():
        holder.delete(key)


def _refill(target: Any, contents: list[Any]) -> None:
    _holder_class(type(target))(target, contents).restore()


def _set_class(target: Any, kind: type) -> None:
    object.__setattr__(target, "__class__", kind)


def _set_state(target: Any, state: Any, deleted: set[str]) -> None:
    _assign(target, "attributes", {}, deleted)
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        vars(target).update(state)
