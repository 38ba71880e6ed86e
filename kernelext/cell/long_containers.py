"""This module spares the walk most of a long container, such as a dataset of a million records.

If the cell only picks items by key, the others are out of its reach. Otherwise, items that hold
nothing but plain data are saved in bulk.
"""

import ast
import itertools
import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelext.cell import kinds
from kernelext.cell.holders import Batch
from kernelext.cell.program import Program
from kernelext.support.users_code import is_users_module

LONG = 1024  # items, which are also looked at in runs of this many
_DEEPEST, _MOST_PARTS = 8, 2**22  # past these, a run's items may refer to each other
_RECORD_BASES = (object, types.SimpleNamespace)
_chained = itertools.chain.from_iterable


class Picked(NamedTuple):
    """These are all the keys that a cell uses on one container."""

    keys: list[Any]
    variables: set[str]  # the notebook's variables that those keys were read from
    is_written: bool = False  # whether the cell assigns to any of them

    def only_reads(self, container: Any) -> bool:
        """Say whether the cell just reads items that are there, so that an Excerpt will do."""
        if self.is_written or type(container) is tuple:
            return False
        if type(container) is dict:
            return all(type(key) is not slice and key in container for key in self.keys)
        every = range(-len(container), len(container))
        return all(type(key) is slice or (type(key) is int and key in every) for key in self.keys)

    def positions(self, container: Any) -> list[int]:
        if type(container) is dict:
            wanted = {key for key in self.keys if type(key) is not slice}
            return list(itertools.compress(itertools.count(), map(wanted.__contains__, container)))
        every = range(len(container))
        found = {at for key in self.keys if type(key) is slice for at in every[key]}
        numbers = [key for key in self.keys if hasattr(key, "__index__")]
        return sorted(found | {every[at] for at in numbers if -len(every) <= at < len(every)})


class Excerpt:
    """This stands for a long list or dictionary under Dynamo, which would wrap every item."""

    def __init__(self, container: Any, picks: Picked) -> None:
        self.length, self.is_list = len(container), type(container) is list
        keys = picks.positions(container) if self.is_list else picks.keys
        self.items = {key: container[key] for key in keys}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self.items[at] for at in range(self.length)[key]]
        return self.items[key + self.length if self.is_list and key < 0 else key]


def picked(program: Program, names: list[str]) -> dict[int, Picked]:
    """Return, by id, each long container that the cell uses only as `name[key]` or `len(name)`."""
    values = {name: program.lookup(name) for name in names}
    long = {n: v for n, v in values.items() if type(v) in (list, tuple, dict) and len(v) > LONG}
    if not long or program.reflective:
        return {}
    nodes = [node for statement in program.body for node in ast.walk(statement)]
    bound = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    bound |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    found = {name: Picked([], set()) for name in long}
    explained = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Name("len"), [ast.Name() as whole]) if not program.defines("len"):
                explained.add(whole)
            case ast.Subscript(ast.Name(name) as whole, key, ast.Load() | ast.Store()):
                used = {each.id for each in ast.walk(key) if isinstance(each, ast.Name)}
                if name in long and not used & bound and (value := _constant(key, values)):
                    found[name].keys.append(value[0])
                    found[name].variables.update(used)
                    if isinstance(node.ctx, ast.Store):
                        found[name] = found[name]._replace(is_written=True)
                    explained.add(whole)
    whole_uses = {n.id for n in nodes if isinstance(n, ast.Name) and n not in explained}
    ids = list(map(id, long.values()))
    return {
        id(long[name]): each
        for name, each in found.items()
        if name not in whole_uses and ids.count(id(long[name])) == 1
    }


def _constant(key: ast.expr, values: dict[str, Any]) -> tuple[Any] | None:
    """Return the value of a key that is made of literals and plain variables, in a tuple."""
    match key:
        case ast.Constant(value):
            return (value,)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return (-value,)
        case ast.Name(name) if name in values and kinds.is_atom(values[name]):
            return (values[name],)
        case ast.Slice(lower, upper, None):
            ends = [_constant(end, values) if end else (None,) for end in (lower, upper)]
            if all(end and isinstance(end[0], int | None) for end in ends):
                return (slice(*(end[0] for end in ends if end)),)
    return None


class Sorted(NamedTuple):
    positions: list[int]  # of the items that must be walked
    batches: list[Batch]  # these hold the others
    classes: set[type]  # of the others, whose methods the cell may call


def sort_out(values: Sequence[Any]) -> Sorted:
    found = Sorted([], [], set())
    for start in range(0, len(values), LONG):
        run = values[start : start + LONG]
        if (batches := _plain(run, found.classes)) is None:
            found.positions.extend(range(start, start + len(run)))
        else:
            found.batches.extend(batches)
    return found


def _plain(values: Sequence[Any], classes: set[type]) -> list[Batch] | None:
    """Save all the containers inside these values, or return None unless they are plain data."""
    batches: list[Batch] = []
    for _ in range(_DEEPEST):
        below: list[Any] = []
        present = list(map(type, values))
        if not (mutable := set(present) - kinds.ATOMS):
            return batches
        for kind in mutable:
            is_one = map(operator.is_, present, itertools.repeat(kind))
            these = list(itertools.compress(values, is_one))
            if _is_record(kind):
                classes.add(kind)
                kind, these = dict, list(map(operator.attrgetter("__dict__"), these))
            elif issubclass(kind, tuple) and not kind.__dictoffset__:
                classes.add(kind)
                kind = tuple
            if kind not in (dict, list, set, tuple) or sum(map(len, these)) > _MOST_PARTS:
                return None
            batches += [] if kind is tuple else [Batch(these)]
            below += _chained(these)
            below += _chained(map(dict.values, these)) if kind is dict else ()
        values = below
    return None


def _is_record(kind: type) -> bool:
    """Say whether all of such an object is in its `__dict__`, which any code can read."""
    own = [base for base in kind.__mro__ if base not in _RECORD_BASES]
    is_plain = all(is_users_module(b.__module__) and "__getattribute__" not in vars(b) for b in own)
    return is_plain and bool(kind.__dictoffset__) and not kinds.slots(kind)
