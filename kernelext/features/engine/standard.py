"""This module pickles those of Python's own objects that pickle would change or refuse."""

import copyreg
import functools
import io
import sys
import types
import weakref
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from kernelext.cell import function_caches, kinds
from kernelext.features.engine import code


def made_anew(value: Any) -> Any:
    """Return how to make such an object anew from its parts, or None if this isn't one."""
    kind = type(value)
    if kind is types.CodeType:
        return code.code_of, (code.marshalled(value),)
    if kind is types.CellType:
        return _empty_cell, (), _cell_contents(value), None, None, _fill_cell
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
        return _cache, made, entries or None, None, None, _fill_cache
    if value is sys.stdout or value is sys.stderr:
        return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
    return (get_ipython, ()) if issubclass(kind, InteractiveShell) else None


def mended(value: Any) -> Any:
    """Return how to pickle an object that pickle would make wrongly, or else NotImplemented."""
    kind = type(value)
    if issubclass(kind, dict) and kinds.instance_dict(value) is value:
        return _attribute_dict, (kind,), None, None, iter(dict.items(value))
    # Pickle would call the class with `args`, which an `__init__` of its own may not take.
    has_own_init = isinstance(kind.__init__, types.FunctionType)
    if has_own_init and kind.__reduce__ is BaseException.__reduce__:
        return _new_exception, (kind, value.args), vars(value)
    # Pickle would ask the empty copy for `__setstate__`, which a wrapper forwards without end.
    is_default = not hasattr(kind, "__setstate__") and kind not in copyreg.dispatch_table
    if is_default and hasattr(kind, "__getattr__"):
        reduced = value.__reduce_ex__(5)
        if len(reduced) == 5 and type(reduced[2]) is dict:
            return *reduced, set_attributes
    return NotImplemented


def set_attributes(made: Any, attributes: dict[str, Any]) -> None:
    kinds.instance_dict(made).update(attributes)


def _cell_contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _empty_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: tuple[Any, ...]) -> None:
    for value in contents:
        cell.cell_contents = value


def _cache(wrapped: Any, is_typed: bool, most: int | None) -> Any:
    return functools.lru_cache(most, is_typed)(wrapped)


def _fill_cache(made: Any, entries: dict[Any, Any]) -> None:
    function_caches.entries(made).update(entries)


def _attribute_dict(kind: Any) -> Any:
    """Make a dictionary whose keys are its attributes, as `self.__dict__ = self` does."""
    made = dict.__new__(kind)
    object.__setattr__(made, "__dict__", made)
    return made


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _weak(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _new_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)
