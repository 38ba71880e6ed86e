"""This module says what kind of thing an object is, without running any of its code."""

import datetime
import decimal
import fractions
import io
import pathlib
import sys
import types
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelext.support.users_code import is_users_module

# These are immutable, and refer to nothing that can change.
ATOMS = {int, float, complex, bool, str, bytes, type(None), range, slice}
ATOMS |= {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
ATOMS |= {datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal}
ATOMS |= {fractions.Fraction, pathlib.PosixPath, pathlib.WindowsPath, uuid.UUID, np.str_}
# These packages' objects stand for the outside world, or for other threads.
_OUTSIDE = {"IPython", "comm", "ipykernel", "kernelext", "traitlets", "typing", "zmq"}
_OUTSIDE |= {"asyncio", "concurrent", "multiprocessing", "socket", "subprocess"}
_OUTSIDE |= {"logging", "matplotlib", "tensorboard", "threading", "tqdm", "wandb"}
_IMMUTABLE = 1 << 8  # the flag of a class whose attributes can't be set


def is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value)))


def is_outside(kind: type) -> bool:
    bases = [base for base in kind.__mro__[1:] if base.__module__ != "typing"]  # such as Generic
    modules = (each.__module__ for each in (kind, *bases))
    is_mesh = kind.__module__ == "torch.distributed.device_mesh"  # which stands for other ranks
    return is_mesh or issubclass(kind, io.IOBase) or any(map(is_outside_package, modules))


def is_outside_package(module: str | None) -> bool:
    return str(module).partition(".")[0] in _OUTSIDE


def is_opaque_iterator(value: Any) -> bool:
    """Say whether this is a library's iterator, whose position can't be saved and restored."""
    kind = type(value)
    is_walked_iterator = issubclass(kind, Iterator) and not is_outside(kind)
    is_proxy = kind in weakref.ProxyTypes  # which has every special method
    return is_walked_iterator and not (is_proxy or is_users_module(kind.__module__))


def is_over_sequence(iterator: Any) -> bool:
    kind = type(iterator)
    return kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")


def is_made_at_run_time(kind: type) -> bool:
    """Say whether a library made this class for one object, as for a parametrized layer."""
    module = sys.modules.get(str(kind.__module__))
    is_mutable = not kind.__flags__ & _IMMUTABLE and not is_outside(kind)
    return is_mutable and vars(module or sys).get(kind.__name__) is not kind


def instance_dict(value: Any) -> dict[str, Any]:
    has_dict = type(value).__dictoffset__
    attributes = object.__getattribute__(value, "__dict__") if has_dict else {}
    return attributes if isinstance(attributes, dict) else {}


def slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
