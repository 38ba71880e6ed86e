"""This module finds every object that a cell can reach, and puts stand-ins where they are held."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from kernelext.cell import holders, labels, long_containers
from kernelext.cell.program import Program
from kernelext.cell.substitution import substitute
from kernelext.cell.walk import BY_NAME, MODULE_TABLES, Found, Walk

__all__ = ["Found", "Reach"]


class Reach(Walk):
    """A Reach is all that was found from some roots, such as the names that a cell uses."""

    # This is called with a holder and a key, before a stand-in goes there. It may refuse.
    before_put: Callable[[holders.Holder, Any], None] | None = None

    @classmethod
    def of(cls, program: Program, also: Iterable[str] = ()) -> "Reach":
        reach = cls()
        reach._note(program.names)
        reach.is_reflective |= program.reflective
        names = [name for name in [*program.reads, *also] if program.defines(name)]
        reach._use(program.namespace, [name for name in names if name not in program.local])
        reach._use(program.local, names)
        names = list(dict.fromkeys(names))
        reach._picked = long_containers.picked(program, names)
        reach.add([Found(name, program.lookup(name)) for name in names])
        for key, picked in list(reach._picked.items()):
            if not picked.variables.isdisjoint(reach.writes) and key in reach._partly:
                reach._partly.pop(key)()
                reach.add([])
        return reach

    def values(self, package: str) -> list[Any]:
        """Return the arrays of "torch", "jax" or "numpy" that were found."""
        return [found.value for found in self.arrays[package].values()]

    def instances(self, kind: Any) -> list[Any]:
        """Return the objects of a class that were found, other than arrays."""
        return [each.value for each in self.objects.values() if issubclass(type(each.value), kind)]

    def afterwards(self, program: Program, result: list[Any]) -> "Reach":
        """Walk again after the cell has run, to find all that may hold an array or `result`."""
        after = Reach.of(program, also=[*program.names.stored, *program.words])
        filled = [Found("a container", holder.owner) for holder in self.changed_in_bulk()]
        earlier = [found for key, found in self.objects.items() if key not in after._partly]
        for holder in self._globals.values():
            used = after._use(holder.owner, list(holder.used))
            earlier += [
                Found(name, value) for name, value in used if id(value) not in after._partly
            ]
        after.add([Found("the cell's value", result), *earlier, *filled])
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

    def add_every_global(self) -> None:
        """Walk all the notebook's variables, if the user's code can pick one by a computed name."""
        for namespace in [each.owner for each in self._globals.values()]:
            if any(name in self._loads and name not in namespace for name in BY_NAME):
                names = [n for n in list(namespace) if n not in ("In", "Out") and n[:1] != "_"]
                self._later.extend((n, v, labels.item) for n, v in self._use(namespace, names))
        self.add([])

    def replace(self, stand_ins: dict[int, Any]) -> None:
        """Wherever an object with one of these ids is held, put its stand-in there instead."""
        for holder in self.holders if stand_ins else ():
            items = list(holder.items())
            for key, value in items:
                if (new := substitute(value, stand_ins)) is not value:
                    self.put(holder, key, new)
            # An optimizer's state is keyed by its parameters.
            if isinstance(holder, holders.Entries) and any(id(k) in stand_ins for k, _ in items):
                if self.before_put:
                    self.before_put(holder, None)
                keys, values = holder.columns()
                holder.refill(zip([stand_ins.get(id(k), k) for k in keys], values, strict=True))

    def put(self, holder: holders.Holder, key: Any, value: Any) -> None:
        if self.before_put:
            self.before_put(holder, key)
        holder.put(key, value)

    def excerpts(self) -> dict[int, Any]:
        """Return a short stand-in for each long container that the cell only picks from, by id."""
        picks = ((key, self.objects[key].value, self._picked[key]) for key in self._partly)
        return {
            key: long_containers.Excerpt(v, each) for key, v, each in picks if each.only_reads(v)
        }

    def changed_in_bulk(self) -> list[holders.Holder]:
        """Return a holder for each changed container that was empty, or held only plain data."""
        return [holder for batch in self._batches for holder in batch.changed()]

    def holds(self, owner: Any, key: Any) -> bool:
        """Say whether the walk reached this place. Use it only once the walk is over."""
        if id(owner) in self._globals:
            return key in self._globals[id(owner)].used
        return id(owner) in self._owners

    @functools.cached_property
    def _owners(self) -> set[int]:
        in_bulk = (id(each) for batch in self._batches for each in batch.containers)
        return {*in_bulk, *(id(holder.owner) for holder in self.holders)}

    def label(self, holder: holders.Holder, key: Any) -> str:
        if isinstance(holder, holders.Globals):
            return str(key)
        for each, label, step in self._held:
            if each is holder:
                return label if key is None or key in MODULE_TABLES else step(label, key)
        return "a container"
