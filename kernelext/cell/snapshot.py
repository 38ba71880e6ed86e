"""This module restores all that a cell reached, whether it finished, failed or was stopped."""

import array
import contextlib
import copy
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import psutil

from kernelext.cell import kinds
from kernelext.cell.arrays import has_same_bytes
from kernelext.cell.framework import backend
from kernelext.cell.reach import Reach
from kernelext.cell.threads import Threads
from kernelext.model import Finding
from kernelext.support.errors import Unavailable, UsageError
from kernelext.support.interrupts import deferred_interrupts

Undo = Callable[[], object]


class Snapshot:
    """A Snapshot restores the containers in a Reach, and also settings, seeds and array values.

    It leaves what the user's other threads change. If it can't tell, it adds to `findings`.
    """

    def __init__(self, reach: Reach, findings: list[Finding] | None = None) -> None:
        self.reach, self._findings = reach, findings
        reach.add_every_global()
        state: Any = backend("torch", "state") if sys.modules.get("torch") else None
        # A JAX cell may read tensors from a data loader, and must not fail on torch's account.
        has_tensors = reach.arrays["torch"] and (not reach.arrays["jax"] or state.hooks.TENSORS)
        self._tensors: Any = state.Tensors(reach) if has_tensors else None
        print_options: Any = np.get_printoptions()
        restore_printing = functools.partial(np.set_printoptions, **print_options)
        self._undo: list[Undo] = [self._restore_holders, _classes(reach), restore_printing]
        self._undo += _random_state(reach)
        self._undo += [self._restore_tensors] if self._tensors else []
        self._undo += state.settings(reach) if state else []
        self._undo += [_jax_settings()] if sys.modules.get("jax") else []
        self._arrays: list[tuple[Any, Any]] = []  # each with a copy of its values
        self._has_values = False
        self.threads = Threads(reach)
        reach.before_put = self.threads.refuse_stand_in

    def leave_out(self, tensors: set[int]) -> None:
        """Don't copy the values of the tensors with these ids, which the cell is not given."""
        if self._tensors:
            self._tensors.left_out |= tensors

    def save_values(self, tensors: bool = True) -> None:
        """Copy arrays' contents to host memory. Call it before any of the cell really runs."""
        if self._has_values:
            return
        if copied := self._tensors if tensors else None:
            self.threads.refuse_training()
        buffers = list(filter(_is_writable_memory, self.reach.values("numpy")))
        buffers = list(itertools.filterfalse(self.threads.writes_items, buffers))
        _check_memory(sum(b.nbytes for b in buffers) + (copied.nbytes if copied else 0))
        self._arrays = [(buffer, buffer.copy()) for buffer in buffers]
        self._undo += [functools.partial(_restore_array, *pair) for pair in self._arrays]
        for _, value in self.reach.objects.values():
            if type(value) in (bytearray, array.array):
                self._undo.append(functools.partial(value.__setitem__, slice(None), value[:]))
        if copied:
            copied.save_values()
        self._has_values = True

    def also_undo(self, steps: Iterable[Undo]) -> None:
        self._undo += steps

    def changed_arrays(self) -> set[int]:
        """Return the ids of the arrays and tensors whose values differ from the saved ones."""
        changed = {id(now) for now, saved in self._arrays if not has_same_bytes(now, saved)}
        return changed | (self._tensors.changed() if self._tensors else set())

    def restore(self) -> None:
        # An exit stack runs every step even if one raises, and then raises.
        with deferred_interrupts(), contextlib.ExitStack() as stack:
            for undo in reversed(self._undo):
                stack.callback(undo)
            if self.threads:
                self._report(self.threads.on_arrays(self.changed_arrays()))

    def _restore_holders(self) -> None:
        held = [*self.reach.changed_in_bulk(), *self.reach.holders]
        self._report(self.threads.keep_their_changes(held, self._has_values))
        for holder in held:
            holder.restore()

    def _restore_tensors(self) -> None:
        self._tensors.restore(sparing=set() if self._has_values else self.threads.tensors())

    def _report(self, findings: Iterable[Finding]) -> None:
        for finding in list(findings)[:1]:
            if self._findings is None:
                print(finding.message, file=sys.stderr)
            elif not any(each.kind == finding.kind for each in self._findings):
                self._findings.append(finding)


@contextlib.contextmanager
def untouched(reach: Reach, findings: list[Finding] | None = None) -> Iterator[Snapshot]:
    """Undo, when the block ends, whatever it has done to the objects that the cell reaches."""
    snapshot = Snapshot(reach, findings)
    try:
        reach.replace(_stand_ins(reach))
        yield snapshot
    finally:
        snapshot.restore()


def _stand_ins(reach: Reach) -> dict[int, Any]:
    """Return a substitute for each object whose state can't be written back, by its id."""
    stand_ins = dict(reach.caches)
    for key, (label, value) in reach.objects.items():
        kind = type(value)
        if kinds.is_opaque_iterator(value):
            is_count = kind is itertools.count and hasattr(kind, "__copy__")
            copies = kinds.is_over_sequence(value) or is_count
            stand_ins[key] = copy.copy(value) if copies else _unrewindable(label, value)
        elif kind.__module__.startswith("pandas") and kind.__name__.endswith("BlockManager"):
            # From pandas 3, writing to a shallow copy leaves the original as it was.
            is_old = int(sys.modules["pandas"].__version__.partition(".")[0]) < 3
            stand_ins[key] = value.copy(deep=is_old)
    return stand_ins


def _unrewindable(label: str, iterator: Any) -> Any:
    """Return an iterator that refuses to advance, and has the length of the given one."""

    class Unrewindable:
        def __iter__(self) -> "Unrewindable":
            return self

        def __next__(self, *sent: object) -> None:
            raise UsageError(
                f"Inspecting this cell would use up items of `{label}`, which can't be rewound. "
                "Take the item in an earlier cell."
            )

        def __len__(self) -> int:
            return len(iterator)

        def __bool__(self) -> bool:
            return bool(iterator)

        send = __next__

    return Unrewindable()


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
    is_file = isinstance(buffer, np.memmap)
    return bool(buffer.flags.writeable) and not is_file and buffer.dtype != object


def _restore_array(buffer: np.ndarray, saved: np.ndarray) -> None:
    if buffer.shape != saved.shape:
        buffer.resize(saved.shape, refcheck=False)
    buffer.flags.writeable = True
    buffer[...] = saved


def _check_memory(needed: int) -> None:
    if needed and needed > 0.8 * (free := psutil.virtual_memory().available):
        raise Unavailable(
            f"Inspecting this cell runs it, and a copy of the arrays that it reaches would take "
            f"{needed / 1e9:.1f} GB of the {free / 1e9:.1f} GB free. Nothing was changed. "
            "Give the cell smaller arrays, `meta` tensors or `jax.ShapeDtypeStruct`s."
        )
