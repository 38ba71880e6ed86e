"""This module restores all that a cell reached, whether it finished, failed or was stopped."""

import array
import contextlib
import copy
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

from kernelext.cell.framework import backend
from kernelext.cell.reach import Reach, is_opaque_iterator
from kernelext.support.errors import Unavailable, UsageError
from kernelext.support.interrupts import deferred_interrupts
from kernelext.support.users_code import is_users_module

Undo = Callable[[], object]


class Snapshot:
    """A Snapshot restores the containers in a Reach, and also settings, seeds and array values."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        print_options: Any = np.get_printoptions()
        restore_printing = functools.partial(np.set_printoptions, **print_options)
        self._undo: list[Undo] = [reach.restore, _classes(reach), restore_printing]
        self._undo += _random_state(reach)
        self._tensors: Any = None
        self._has_values = False
        if sys.modules.get("torch"):
            state = backend("torch", "state")

            # A JAX cell may read tensors from a data loader, and must not fail on torch's account.
            if reach.arrays["torch"] and (state.hooks.TENSORS or not reach.arrays["jax"]):
                self._tensors = state.Tensors(reach)
                self._undo.append(self._tensors.restore)
            self._undo += state.settings(reach)
        if sys.modules.get("jax"):
            self._undo.append(_jax_settings())

    def leave_out(self, tensors: set[int]) -> None:
        """Don't copy the values of the tensors with these ids, which the cell is not given."""
        if self._tensors:
            self._tensors.left_out |= tensors

    def save_values(self, tensors: bool = True) -> None:
        """Copy arrays' contents to host memory. Call it before any of the cell really runs."""
        if self._has_values:
            return
        buffers = list(filter(_is_writable_memory, self.reach.values("numpy")))
        copied = self._tensors if tensors else None
        _check_memory(sum(b.nbytes for b in buffers) + (copied.nbytes if copied else 0))
        self._undo += [functools.partial(_restore_array, b, b.copy(), b.shape) for b in buffers]
        for _, value in self.reach.objects.values():
            if type(value) in (bytearray, array.array):
                self._undo.append(functools.partial(value.__setitem__, slice(None), value[:]))
        if copied:
            copied.save_values()
        self._has_values = True

    def restore(self) -> None:
        # An exit stack runs every step even if one raises, and then raises.
        with deferred_interrupts(), contextlib.ExitStack() as stack:
            for undo in reversed(self._undo):
                stack.callback(undo)


@contextlib.contextmanager
def untouched(reach: Reach) -> Iterator[Snapshot]:
    """Undo, when the block ends, whatever it has done to the objects that the cell reaches."""
    snapshot = Snapshot(reach)
    try:
        reach.replace(_stand_ins(reach))
        yield snapshot
    finally:
        snapshot.restore()


def fresh_caches(reach: Reach) -> dict[int, Any]:
    """Return empty stand-ins for the user's `functools.cache`s, which would keep a tracer."""
    return {
        key: functools.lru_cache(**value.cache_parameters())(value.__wrapped__)
        for key, (_, value) in reach.objects.items()
        if type(value) is functools._lru_cache_wrapper and is_users_module(value.__module__)
    }


def _stand_ins(reach: Reach) -> dict[int, Any]:
    """Return a substitute for each object whose state can't be written back, by its id."""
    stand_ins = fresh_caches(reach)
    for key, (label, value) in reach.objects.items():
        kind = type(value)
        if is_opaque_iterator(value):
            over_sequence = kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")
            copies = over_sequence or (kind is itertools.count and hasattr(kind, "__copy__"))
            stand_ins[key] = copy.copy(value) if copies else _Unrewindable(label)
        elif kind.__module__.startswith("pandas") and kind.__name__.endswith("BlockManager"):
            stand_ins[key] = value.copy()
    return stand_ins


class _Unrewindable:
    def __init__(self, label: str) -> None:
        self._label = label

    def __iter__(self) -> "_Unrewindable":
        return self

    def __next__(self, *sent: object) -> None:
        raise UsageError(
            f"Inspecting this cell would use up items of `{self._label}`, which can't be rewound. "
            "Take the item in an earlier cell."
        )

    send = __next__


def _classes(reach: Reach) -> Undo:
    """Save each object's class, because a lazy `nn.Module` changes its class on first use."""
    values = [found.value for found in reach.objects.values()]
    kinds = list(map(type, values))

    def restore() -> None:
        for value, kind in zip(values, kinds, strict=True):
            if type(value) is not kind:
                object.__setattr__(value, "__class__", kind)

    return restore


def _random_state(reach: Reach) -> Iterator[Undo]:
    yield functools.partial(random.setstate, random.getstate())
    yield functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    for _, value in reach.objects.values():
        kind = type(value)
        if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            yield functools.partial(value.setstate, value.getstate())
        elif issubclass(kind, np.random.RandomState):
            yield functools.partial(value.set_state, value.get_state(legacy=False))
        elif issubclass(kind, np.random.Generator):
            bits = value.bit_generator
            yield functools.partial(setattr, bits, "state", bits.state)


def _jax_settings() -> Undo:
    config = sys.modules["jax"].config
    saved = dict(config.values)

    def restore() -> None:
        for name, value in config.values.items():
            if name in saved and value != saved[name]:
                config.update(name, saved[name])

    return restore


def _is_writable_memory(buffer: np.ndarray) -> bool:
    return bool(buffer.flags.writeable) and not isinstance(buffer, np.memmap)  # that is a file


def _restore_array(buffer: np.ndarray, saved: np.ndarray, shape: tuple[int, ...]) -> None:
    if buffer.shape != shape:
        buffer.resize(shape, refcheck=False)
    buffer.flags.writeable = True
    buffer[...] = saved


def _check_memory(needed: int) -> None:
    if needed and needed > 0.8 * (free := psutil.virtual_memory().available):
        raise Unavailable(
            f"Inspecting this cell runs it, and a copy of the arrays that it reaches would take "
            f"{needed / 1e9:.1f} GB of the {free / 1e9:.1f} GB free. Nothing was changed. "
            "Give the cell smaller arrays, `meta` tensors or `jax.ShapeDtypeStruct`s."
        )
