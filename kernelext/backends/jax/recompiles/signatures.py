"""This module describes the key that `jax.jit` compiles by, and how two such keys differ."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelext.backends.compile_log import brief
from kernelext.model.recompiles import Change
from kernelext.support.wording import array_type, count

UNKNOWN = object()  # a sharding that isn't known; None means not committed to any device


@dataclass
class Signature:
    function: Callable[[], Any]  # a weak reference
    under: tuple[str, ...] | None  # the transformations around it; None for a call before the cell
    trees: dict[str, Any]  # this field and the next two are keyed by the argument's name
    leaves: dict[str, list[tuple[Any, Any]]]  # abstract value and sharding
    statics: dict[str, Any]
    keywords: frozenset[str]
    settings: dict[str, Any]
    options: dict[str, Any]
    labels: dict[str, list[str]] = field(default_factory=dict)  # a label for each leaf

    def describe(self) -> str:
        arrays = [
            f"{name}: {_type(leaves[0][0])}"
            if self.labels[name] == [name]
            else f"{name}: {count(len(leaves), 'array')}"
            for name, leaves in self.leaves.items()
        ]
        return ", ".join([*arrays, *(f"{k}={brief(v)}" for k, v in self.statics.items())])

    def distance(self, old: "Signature") -> tuple[int, int, int]:
        """Return a sort key: the changes of structure, then all changes, then those of rank."""
        changes = list(self.changes_from(old))
        ranks = ([len(a.shape) for part in s.leaves.values() for a, _ in part] for s in (self, old))
        reshaped = sum(change.what in ("structure", "passing") for change in changes)
        return reshaped, len(changes), sum(map(operator.ne, *ranks))

    def changes_from(self, old: "Signature") -> Iterator[Change]:
        for name in dict.fromkeys([*self.trees, *self.statics, *old.trees, *old.statics]):
            if old._passing(name) != self._passing(name):
                yield Change("passing", name, old._passing(name), self._passing(name))
            elif name in self.statics:
                before, after = old.statics[name], self.statics[name]
                if type(before) is not type(after) or before != after:
                    yield _static(name, before, after)
            elif old.trees[name] != self.trees[name]:
                yield _structure(name, old.trees[name], self.trees[name])
            else:
                leaves = zip(self.labels[name], old.leaves[name], self.leaves[name], strict=True)
                for label, before, after in leaves:
                    yield from _leaf(label, *before, *after)
        yield from _differences("setting", old.settings, self.settings)
        yield from _differences("option", old.options, self.options)

    def _passing(self, name: str) -> str:
        if name not in self.trees and name not in self.statics:
            return "left out"
        how = "by keyword" if name in self.keywords else "by position"
        return f"static, {how}" if name in self.statics else how


def positional_names(signature: inspect.Signature | None, passed: int) -> list[str]:
    parameters = list(signature.parameters.values()) if signature else []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{at}]" for at in range(passed))][:passed]


def _differences(what: str, was: dict[str, Any], now: dict[str, Any]) -> list[Change]:
    return [Change(what, k, brief(was[k]), brief(v)) for k, v in now.items() if was[k] != v]


def _static(name: str, before: Any, after: Any) -> Change:
    if brief(before) == brief(after) and type(after).__eq__ is object.__eq__:
        return Change("static object", name, "", brief(after))
    return Change("static value", name, brief(before), brief(after))


def _structure(name: str, before: Any, after: Any) -> Change:
    """Describe the change at the innermost dict, list or tuple that holds the difference."""
    node, old, new = after.node_data(), before.children(), after.children()
    is_alike = node == before.node_data() and len(old) == len(new)
    if is_alike and node and node[0] in (dict, list, tuple):
        at = next(at for at in range(len(new)) if old[at] != new[at])
        key = node[1][at] if node[0] is dict else at
        return _structure(f"{name}[{key!r}]", old[at], new[at])
    if field := _static_field(before, after):
        return Change("static field", name, *field)
    return Change("structure", name, _outline(before, after), _outline(after, before))


def _static_field(before: Any, after: Any) -> tuple[str, str] | None:
    """Find a named setting that differs inside a custom node, such as a Flax module's."""
    nodes, old, new = (before.node_data(), after.node_data()), before.children(), after.children()
    if None in nodes or nodes[0][0] is not nodes[1][0] or len(old) != len(new):
        return None
    if nodes[0] != nodes[1]:
        return next(_settings(nodes[0][1], nodes[1][1], ""), None)
    return _static_field(*next((a, b) for a, b in zip(old, new, strict=True) if a != b))


def _settings(before: Any, after: Any, name: str) -> Iterator[tuple[str, str]]:
    if type(before) is type(after) and before == after:
        return
    if type(before) is type(after) and dataclasses.is_dataclass(before):
        names = [each.name for each in dataclasses.fields(before)]
        for each in names:  # a wrapper with one field, such as Flax's `Static`, names nothing
            inner = name if name and len(names) == 1 else each
            yield from _settings(getattr(before, each), getattr(after, each), inner)
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple):
        is_named = len(before) == 2 and type(before[0]) is str and before[:1] == after[:1]
        for pair in zip(before, after, strict=True) if len(before) == len(after) else ():
            yield from _settings(*pair, before[0] if is_named else name)
    elif name and all(isinstance(each, int | float | str | None) for each in (before, after)):
        yield f"{name}={brief(before)}", f"{name}={brief(after)}"


def _outline(tree: Any, other: Any) -> str:
    if tree.node_data() is None:
        return "an array"
    kind, data = tree.node_data()
    if kind in (list, tuple):
        return f"{kind.__name__} of {len(tree.children())}"
    if kind is dict:
        others = other.node_data()[1] if (other.node_data() or [None])[0] is dict else ()
        keys = data if len(data) <= 4 else [key for key in data if key not in others][:4]
        return "{" + ", ".join([*map(brief, keys), *["…"] * (len(keys) < len(data))]) + "}"
    return "None" if kind is type(None) else f"{kind.__name__} {brief(data)}".removesuffix(" None")


def _leaf(name: str, old: Any, was_on: Any, new: Any, now_on: Any) -> list[Change]:
    changes = []
    if old.shape != new.shape:
        changes.append(Change("shape", name, _type(old, False), _type(new, False)))
    if old.dtype != new.dtype:
        changes.append(Change("dtype", name, str(old.dtype), str(new.dtype)))
    # A Python scalar that becomes a vector stops being weak too, which is no second cause.
    if not changes and old.weak_type != new.weak_type:
        changes.append(Change("weak type", name, _type(old), _type(new)))
    if UNKNOWN not in (was_on, now_on) and was_on != now_on:
        changes.append(Change("sharding", name, _placement(was_on), _placement(now_on)))
    if not changes and old != new:
        changes.append(Change("type", name, str(old), str(new)))
    return changes


def _type(aval: Any, weak: bool = True) -> str:
    return "weak " * (weak and aval.weak_type) + array_type(aval.dtype, aval.shape)


def _placement(sharding: Any) -> str:
    if sharding is None:
        return "uncommitted"
    if hasattr(sharding, "spec"):
        axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"{sharding.spec} on mesh({axes})"
    return ", ".join(sorted(f"{device.platform}:{device.id}" for device in sharding.device_set))
