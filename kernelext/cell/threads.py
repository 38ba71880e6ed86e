"""This module keeps an inspection from undoing the work of the user's other threads."""

import functools
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from kernelext.cell import holders, kinds
from kernelext.cell.reach import Found, Reach
from kernelext.cell.syntax import ITEM
from kernelext.model import Finding
from kernelext.support.errors import UsageError
from kernelext.support.users_code import is_users

_MUTATORS = {"append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove"}
_MUTATORS |= {"add", "discard", "update", "setdefault", "clear", "sort", "fill"}
_WAIT = "Nothing was changed. Wait for that thread, or give the cell a `copy.deepcopy`."


class Threads:
    """These are the user's other threads, each with all that it can reach."""

    def __init__(self, reach: Reach) -> None:
        self._ours = reach
        self._theirs = list(_running())

    def refuse_stand_in(self, holder: holders.Holder, key: Any) -> None:
        """Raise if a thread could pick up what is about to be put here, and fail on it."""
        for name, theirs in self._theirs:
            if theirs.holds(holder.owner, key):
                what = self._ours.label(holder, key)
                raise UsageError(
                    f"The thread {name} uses `{what}`, and would see a stand-in. {_WAIT}"
                )

    def refuse_training(self) -> None:
        """Raise if a thread writes to the cell's tensors, as putting them back would undo that."""
        for name, theirs in self._theirs:
            in_place = any(n.endswith("_") and not n.startswith("_") for n in theirs.mentions)
            trains = in_place or theirs.has_optimizer or "backward" in theirs.mentions
            for key, (label, _) in self._ours.arrays["torch"].items() if trains else ():
                if key in theirs.arrays["torch"]:
                    raise UsageError(
                        f"The thread {name} may write to `{label}`. Inspecting this cell runs it "
                        f"and then puts that tensor back, which would undo that work. {_WAIT}"
                    )

    def refuse_handing_over(self) -> None:
        """Raise if the cell may put something in a queue that a thread is reading."""
        puts = not self._ours.mentions.isdisjoint(("put", "put_nowait"))
        for name, theirs in self._theirs if puts else ():
            for key, (label, value) in self._ours.objects.items():
                if issubclass(type(value), queue.Queue) and key in theirs.objects:
                    raise UsageError(
                        f"The thread {name} uses `{label}`, and could take an array from it that "
                        "has no value yet. Nothing was changed. Use --eager."
                    )

    def tensors(self) -> set[int]:
        """Return the ids of the tensors that a thread reaches."""
        return {key for _, theirs in self._theirs for key in theirs.arrays["torch"]}

    def writes_items(self, array: Any) -> bool:
        """Say whether a change to this NumPy array must be a thread's, and not the cell's."""
        users = (theirs for _, theirs in self._theirs if id(array) in theirs.arrays["numpy"])
        return ITEM not in self._ours.writes and any(ITEM in theirs.writes for theirs in users)

    def keep_their_changes(self, held: list[holders.Holder], has_run: bool) -> Iterator[Finding]:
        """Mark what a thread changed as not to be restored. Yield a finding if that is unclear."""
        for holder in held if self._theirs else ():
            kept = []
            for key in holder.changed():
                sharers = {name: t for name, t in self._theirs if t.holds(holder.owner, key)}
                ways = self._ways(holder, key)
                suspects = [name for name, theirs in sharers.items() if _writes(theirs, ways)]
                is_ours = _writes(self._ours, ways)
                if is_global := isinstance(holder, holders.Globals):
                    is_named = self._ours.holds(holder.owner, key) or self._ours.is_reflective
                    is_kept = not is_ours and bool(suspects or not is_named)
                elif sharers and (not has_run or id(holder.owner) in self._queues):
                    is_kept = True
                else:
                    is_kept = bool(suspects) and not is_ours
                if is_kept:
                    kept.append(key)
                elif unclear := suspects or ([] if is_ours or is_global else list(sharers)):
                    yield _undone(unclear[0], self._ours.label(holder, key))
            holder.keep(kept)

    def on_arrays(self, changed: set[int]) -> Iterator[Finding]:
        """Yield a finding for each thread that uses one of the arrays that are to be put back."""
        for name, theirs in self._theirs:
            for package, arrays in self._ours.arrays.items():
                shared = changed & arrays.keys() & theirs.arrays[package].keys()
                yield from (_undone(name, arrays[key].label) for key in sorted(shared)[:1])

    def __bool__(self) -> bool:
        return bool(self._theirs)

    def _ways(self, holder: holders.Holder, key: Any) -> set[str]:
        """Return what code would have to mention to make this change."""
        reaches = (self._ours, *(theirs for _, theirs in self._theirs))
        is_name = type(key) is str and any(key in each.writes for each in reaches)
        return {key} if is_name or isinstance(holder, holders.Globals) else {ITEM, *_MUTATORS}

    @functools.cached_property
    def _queues(self) -> set[int]:
        """Return the ids of the parts of each queue. One that a thread uses is never rewound."""
        values = (value for _, value in self._ours.objects.values())
        found = [vars(each) for each in values if issubclass(type(each), queue.Queue)]
        return {id(part) for attributes in found for part in (attributes, *attributes.values())}


def _writes(reach: Reach, ways: set[str]) -> bool:
    return not ways.isdisjoint(reach.writes | (reach.mentions & _MUTATORS))


def _undone(thread: str, label: str) -> Finding:
    message = (
        f"`{label}` changed while the cell ran, and was put back. The thread {thread} uses it "
        "too, so if the change was that thread's, it is lost."
    )
    return Finding("thread", None, message)


def _running() -> Iterator[tuple[str, Reach]]:
    """Yield the name and the reach of each other thread that has any of the user's code or data."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.ident not in frames:
            continue
        reach, own = Reach(), dict(vars(thread))
        makers = [base for base in type(thread).__mro__ if base.__module__ != "threading"]
        modules = [getattr(each, "__module__", None) for each in (*makers, own.get("_target"))]
        is_service = any(map(kinds.is_outside_package, modules))  # such as Jupyter's own
        roots = [] if is_service else [type(thread), *own.values()]
        for frame, _ in traceback.walk_stack(frames[thread.ident]):
            if is_users(frame.f_code.co_filename):
                reach.add_code(frame.f_code, frame.f_globals)
                roots += [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
        reach.add([Found(thread.name, root) for root in roots])
        has_queue = any(issubclass(type(v), queue.Queue) for _, v in reach.objects.values())
        if reach.mentions or has_queue or any(reach.arrays.values()):
            yield repr(thread.name), reach
