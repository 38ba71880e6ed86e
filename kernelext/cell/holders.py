"""This module reads, writes and restores each kind of mutable container in the same way."""

import collections
import operator
from collections.abc import Iterable
from typing import Any

_MISSING = object()
_FREED = ("__compiled_fn", "__resume_at", "__builtins_dict")  # Dynamo frees these with its code


class Holder:
    """A Holder remembers what an object held when it was first seen, and can put that back."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.saved = self.read()

    def read(self) -> Any:
        """Return a shallow copy of the contents. Unless it is a dict, override `restore` too."""
        raise NotImplementedError

    def items(self) -> Iterable[tuple[Any, Any]]:
        return self.read().items()

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def delete(self, key: Any) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        now = self.read()
        for key in now.keys() - self.saved.keys():
            self.delete(key)
        for key, value in self.saved.items():
            if now.get(key, _MISSING) is not value:
                self.put(key, value)


def _identical(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Entries(Holder):
    """This holds a dictionary or an instance's `__dict__`, bypassing any subclass's overrides."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        ordered = isinstance(owner, collections.OrderedDict)
        self._base: Any = collections.OrderedDict if ordered else dict
        super().__init__(owner)

    def read(self) -> list[tuple[Any, Any]]:
        # A list of pairs is used because copying must not call a key's __hash__ or __eq__.
        return list(self._base.items(self.owner))

    def items(self) -> list[tuple[Any, Any]]:
        return self.read()

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.owner, key, value)

    def refill(self, items: list[tuple[Any, Any]]) -> None:
        self._base.clear(self.owner)
        for key, value in items:
            self.put(key, value)

    def restore(self) -> None:
        now = self.read()
        if not _identical([key for key, _ in now], [key for key, _ in self.saved]):
            self.refill(self.saved)
            return
        for (key, value), (_, saved) in zip(now, self.saved, strict=True):
            if value is not saved:
                self.put(key, saved)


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

    def restore(self) -> None:
        for name in self.owner.keys() - self.saved.keys():
            # Dynamo installs dunder names, and deletes them itself when its code is freed.
            if not is_dynamos(name):
                del self.owner[name]
        for name, value in self.saved.items():
            if self.owner.get(name, _MISSING) is not value and not name.startswith(_FREED):
                self.owner[name] = value


def is_dynamos(name: str) -> bool:
    """Say whether Dynamo added this new global. Its guards read some, such as `__import_x`."""
    return name.startswith("__import_") or (name.startswith("__") and not name.endswith("__"))


class Elements(Holder):
    """This holds a list or a deque."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def items(self) -> Iterable[tuple[int, Any]]:
        return enumerate(self.read())

    def put(self, key: int, value: Any) -> None:
        self.owner[key] = value

    def restore(self) -> None:
        if not _identical(self.owner, self.saved):
            self.owner.clear()
            self.owner.extend(self.saved)


class Members(Holder):
    """This holds a set. Each member is its own key."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def items(self) -> Iterable[tuple[Any, Any]]:
        return [(member, member) for member in self.owner]

    def put(self, key: Any, value: Any) -> None:
        # An unhashable stand-in, such as a tracer, can't be in a set: the member stays.
        if type(value).__hash__ is not None:
            self.owner.discard(key)
            self.owner.add(value)

    def restore(self) -> None:
        if not _identical(self.read(), self.saved):
            self.owner.clear()
            self.owner.update(self.saved)


class Empties(Holder):
    """One of these holds all the empty containers, since each `nn.Module` has a dozen for hooks."""

    def read(self) -> None:
        return None

    def filled(self) -> list[Any]:
        return list(filter(None, self.owner))

    def items(self) -> Iterable[tuple[tuple[Holder, Any], Any]]:
        kinds: dict[type, Any] = {list: Elements, set: Members}
        for container in self.filled():
            holder = kinds.get(type(container), Entries)(container)
            yield from (((holder, key), value) for key, value in holder.items())

    def put(self, key: tuple[Holder, Any], value: Any) -> None:
        key[0].put(key[1], value)

    def restore(self) -> None:
        for container in self.filled():
            container.clear()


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
