"""This module pickles a class by value. It mends what cloudpickle's copy would get wrong."""

import contextlib
import dataclasses
import enum
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle

from kernelext.features.engine.parcels import Call
from kernelext.support.caches import Recent
from kernelext.support.users_code import is_users

_READ_FIELDS = ("equinox.", "flax.struct")
_classes: Recent[type] = Recent(1024)  # Dynamo recognizes a class by its identity.


@contextlib.contextmanager
def by_value(module: str) -> Iterator[None]:
    """Have cloudpickle send a module's classes by value, as it does those of a notebook."""
    with contextlib.ExitStack() as stack:
        if module not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[module])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[module])
        yield


def mended(kind: type, reduced: tuple[Any, ...], afterwards: Any) -> tuple[Any, ...]:
    """Improve on how cloudpickle `reduced` a class. `afterwards` is called with the copy."""
    make, arguments, contents, _, _, fill = reduced
    # Slots can't be added later. An enum's and a named tuple's metaclass makes its own.
    if "__slots__" in vars(kind) and not (issubclass(kind, enum.Enum) or "_fields" in vars(kind)):
        arguments[3]["__slots__"] = vars(kind)["__slots__"]
    bases = (str(base.__module__) for base in kind.__mro__)
    if dataclasses.is_dataclass(kind) and any(base.startswith(_READ_FIELDS) for base in bases):
        arguments[3].update(_fields_of(kind))
    state = fill, contents, set(vars(kind)), afterwards
    return _empty, (make, arguments, kind.__mro__[1:]), state, None, None, _fill


def _empty(make: Any, arguments: tuple[Any, ...], bases: tuple[type, ...]) -> Any:
    """Make a class without the user's `__init_subclass__`, which has run for it already."""
    with contextlib.ExitStack() as stack:
        for base in bases:
            hook = vars(base).get("__init_subclass__")
            function = getattr(hook, "__func__", None)
            if inspect.isfunction(function) and is_users(function.__code__.co_filename):
                type.__delattr__(base, "__init_subclass__")
                stack.callback(type.__setattr__, base, "__init_subclass__", hook)
        return make(*arguments)


def _fill(kind: type, state: tuple[Any, Any, set[str], Any]) -> None:
    """Have cloudpickle fill a class, which may be here from an earlier cell."""
    fill, contents, names, afterwards = state
    for name in vars(kind).keys() - names:
        if not name.startswith("__") or inspect.isfunction(vars(kind)[name]):
            type.__delattr__(kind, name)
    _classes.get(id(kind), lambda: kind)
    fill(kind, contents)
    if afterwards:
        afterwards(kind)


def _fields_of(kind: Any) -> dict[str, Any]:
    """Equinox and Flax read a class's fields as it is made. cloudpickle adds them only later."""
    made = {}
    for each in dataclasses.fields(kind):
        flags = {key: value for key, value in each.metadata.items() if type(value) is bool}
        made[each.name] = Call(_field, (flags, each.init))
    return made | {"__annotations__": dict.fromkeys(made, object)}


def _field(metadata: dict[str, bool], init: bool) -> Any:
    return dataclasses.field(metadata=metadata, init=init, kw_only=True)
