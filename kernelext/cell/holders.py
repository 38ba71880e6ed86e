"""This module reads, writes and restores each kind of mutable container in the same way."""

import collections
import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

_MISSING = object()
_FREED = ("__compiled_fn", "__resume_at", "__builtins_dict")  # Dynamo frees these with its code
_chained = itertools.chain.from_iterable


class Holder:
    """A Holder remembers what an object held when it was first seen, and can put that back."""

    _kept: Collection[Any] = ()

    def __init__(self, owner: Any, saved: Any = None) -> None:
        self.owner = owner
        self.saved = self.read() if saved is None else saved

    def read(self) -> Any:
        """Return a shallow copy of the contents. The methods below take it to be a dict."""
        raise NotImplementedError

    def items(self) -> Iterable[tuple[Any, Any]]:
        return self.read().items()

    def values(self) -> Iterable[Any]:
        return [value for _, value in self.items()]

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def delete(self, key: Any) -> None:
        raise NotImplementedError

    def changed(self) -> list[Any]:
        """Return the keys that were assigned, added or removed. None stands for the whole."""
        now = self.read()
        keys = now.keys() | self.saved.keys()
        return [k for k in keys if now.get(k, _MISSING) is not self.saved.get(k, _MISSING)]

    def keep(self, keys: Collection[Any]) -> None:
        """Have `restore` leave these changed keys as it finds them."""
        self._kept = keys

    def restore(self) -> None:
        for key in (key for key in self.changed() if key not in self._kept):
            if key in self.saved:
                self.put(key, self.saved[key])
            else:
                self.delete(key)


def _identical(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Ordered(Holder):
    """This holds a container that may be very long, and whose contents are read as a list."""

    followed: list[int] | None = None  # of a long one, the positions whose items were walked

    def columns(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the present keys and values."""
        raise NotImplementedError

    def items(self) -> Iterable[tuple[Any, Any]]:
        keys, values = self.columns()
        if self.followed is None:
            return zip(keys, values, strict=True)
        places = [*self.followed, *range(self._length, len(keys))]
        return [(keys[at], values[at]) for at in places if at < len(keys)]

    def values(self) -> Iterable[Any]:
        return self.columns()[1]

    @property
    def _length(self) -> int:
        return len(self.saved)

    def changed(self) -> list[Any]:
        return [] if _identical(self.read(), self.saved) else [None]


class Entries(Ordered):
    """This holds a dictionary or an instance's `__dict__`, bypassing any subclass's overrides."""

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict

    @property
    def _length(self) -> int:
        return len(self.saved) // 2

    def read(self) -> list[Any]:
        # Keys and values alternate in a list, because copying must not call a key's __hash__.
        return list(_chained(self._base.items(self.owner)))

    def columns(self) -> tuple[list[Any], list[Any]]:
        both = self.read()
        return both[::2], both[1::2]

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.owner, key, value)

    def refill(self, items: Iterable[tuple[Any, Any]]) -> None:
        self._base.clear(self.owner)
        for key, value in items:
            self.put(key, value)

    def changed(self) -> list[Any]:
        if _identical(both := self.read(), self.saved):
            return []
        now, before = _by_key(both), _by_key(self.saved)
        every = (now | before).items()
        keys = [key for at, (key, _) in every if _value(now, at) is not _value(before, at)]
        return keys or [None]  # only the order has changed

    def restore(self) -> None:
        if _identical(both := self.read(), self.saved):
            return
        now, wanted, kept = _by_key(both), _by_key(self.saved), set(map(id, self._kept))
        if not kept and list(now) != list(wanted):
            self.refill(wanted.values())
            return
        for at in now.keys() - wanted.keys() - kept:
            self._base.__delitem__(self.owner, now[at][0])
        for at, (key, value) in wanted.items():
            if at not in kept and _value(now, at) is not value:
                self.put(key, value)


def _by_key(both: list[Any]) -> dict[int, tuple[Any, Any]]:
    return {id(key): (key, value) for key, value in zip(both[::2], both[1::2], strict=True)}


def _value(entries: dict[int, tuple[Any, Any]], at: int) -> Any:
    return entries[at][1] if at in entries else _MISSING


class Globals(Holder):
    """This holds a namespace. All of it is restored, but only the names in `used` are followed."""

    def __init__(self, owner: dict[str, Any]) -> None:
        super().__init__(owner)
        self.used: dict[str, None] = {}

    def read(self) -> dict[str, Any]:
        return dict(self.owner)

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self.owner[name]) for name in self.used if name in self.owner]

    def put(self, key: str, value: Any) -> None:
        self.owner[key] = value

    def delete(self, key: str) -> None:
        del self.owner[key]

    def changed(self) -> list[str]:
        # Dynamo installs dunder names, and deletes them itself when its code is freed.
        return [
            name
            for name in super().changed()
            if not (name.startswith(_FREED) if name in self.saved else is_dynamos(name))
        ]


def is_dynamos(name: str) -> bool:
    """Say whether Dynamo added this new global. Its guards read some, such as `__import_x`."""
    return name.startswith("__import_") or (name.startswith("__") and not name.endswith("__"))


class Elements(Ordered):
    """This holds a list or a deque."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def columns(self) -> tuple[range, list[Any]]:
        is_long_list = type(self.owner) is list and self.followed is not None
        values = self.owner if is_long_list else self.read()
        return range(len(values)), values

    def put(self, key: int, value: Any) -> None:
        self.owner[key] = value

    def restore(self) -> None:
        if not self._kept and self.changed():
            self.owner.clear()
            self.owner.extend(self.saved)


class Members(Ordered):
    """This holds a set. Each member is its own key."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def columns(self) -> tuple[list[Any], list[Any]]:
        return (members := self.read()), members

    def put(self, key: Any, value: Any) -> None:
        # An unhashable stand-in, such as a tracer, can't be in a set: the member stays.
        if type(value).__hash__ is not None:
            self.owner.discard(key)
            self.owner.add(value)

    def restore(self) -> None:
        if not self._kept and self.changed():
            self.owner.clear()
            self.owner.update(self.saved)


class ObjectArray(Ordered):
    """This holds a NumPy array of Python objects."""

    def read(self) -> list[Any]:
        return list(self.owner.flat)

    def columns(self) -> tuple[range, list[Any]]:
        return range(self.owner.size), self.read()

    def put(self, key: int, value: Any) -> None:
        self.owner[np.unravel_index(key, self.owner.shape)] = value

    def restore(self) -> None:
        for at, (now, saved) in enumerate(zip(self.read(), self.saved, strict=False)):
            if now is not saved and not self._kept:
                self.put(at, saved)


class Batch:
    """A Batch remembers many plain dictionaries, lists and sets, at a few bytes for each item."""

    def __init__(self, containers: list[Any]) -> None:
        self.containers, self._sizes = containers, list(map(len, containers))
        self._contents = list(self._read())

    def _read(self) -> Iterable[Any]:
        are_dicts = self.containers and type(self.containers[0]) is dict
        return _chained(
            _chained(map(dict.items, self.containers)) if are_dicts else self.containers
        )

    def changed(self) -> list[Holder]:
        """Return a holder for each container that has changed, with its earlier contents."""
        has_sizes = self._sizes == list(map(len, self.containers))
        if has_sizes and all(map(operator.is_, self._read(), self._contents)):
            return []
        contents, found = iter(self._contents), []
        for container, size in zip(self.containers, self._sizes, strict=True):
            saved = list(itertools.islice(contents, size * (1 + (type(container) is dict))))
            found.append(_holder_of(container, saved))
        return [holder for holder in found if holder.changed()]


class Empties(Batch):
    """One of these has all the empty containers, since each `nn.Module` has a dozen for hooks."""

    def changed(self) -> list[Holder]:
        return [_holder_of(container, []) for container in filter(None, self.containers)]


def _holder_of(container: Any, saved: list[Any]) -> Holder:
    kinds: dict[type, type[Holder]] = {list: Elements, set: Members}
    return kinds.get(type(container), Entries)(container, saved)


class Slots(Holder):
    """This holds attributes behind descriptors: `__slots__`, a closure cell, default arguments."""

    def __init__(self, owner: Any, descriptors: dict[str, Any]) -> None:
        self._descriptors = descriptors
        super().__init__(owner)

    def read(self) -> dict[str, Any]:
        values = {}
        for name, descriptor in self._descriptors.items():
            try:
                values[name] = descriptor.__get__(self.owner)
            except (AttributeError, ValueError):  # an empty slot or cell
                continue
        return values

    def put(self, key: str, value: Any) -> None:
        self._descriptors[key].__set__(self.owner, value)

    def delete(self, key: str) -> None:
        self._descriptors[key].__delete__(self.owner)


class ClassAttributes(Holder):
    def read(self) -> dict[str, Any]:
        return dict(vars(self.owner))

    def put(self, key: str, value: Any) -> None:
        type.__setattr__(self.owner, key, value)

    def delete(self, key: str) -> None:
        type.__delattr__(self.owner, key)


class PartialArguments(Holder):
    """This holds the positional arguments of a `functools.partial`, which has no setter."""

    def read(self) -> dict[str, Any]:
        return {"args": self.owner.args}

    def put(self, key: str, value: Any) -> None:
        partial = self.owner
        partial.__setstate__((partial.func, value, partial.keywords, vars(partial)))
