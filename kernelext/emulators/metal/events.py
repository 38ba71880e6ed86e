"""This module mirrors the runtime's reports of a launch, and puts them into words."""

import ctypes
import enum
import re
import signal
from collections.abc import Callable, Sequence

from kernelext.support.wording import count

Kind = enum.IntEnum(
    "Kind",
    "RACE UNINITIALIZED INACTIVE LOST_UPDATE OUTSIDE SUBSCRIPT WILD READ_ONLY "
    "MISALIGNED BARRIER DIVISION TOO_MUCH_MEMORY STACK CRASH NO_RETURN",
    start=0,
)
Locate = Callable[[int, int], tuple[str, int, int]]  # slot and byte -> name, index and length


class Event(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("happened", "kind", "slot", "writes")),
        *((name, ctypes.c_int64) for name in ("index", "size", "group", "other_group")),
        *((name, ctypes.c_uint32) for name in ("line", "column")),
        *((name, ctypes.c_uint32 * 3) for name in ("position", "shape")),
        ("name", ctypes.c_char * 96),
        ("frames", ctypes.c_uint64 * 16),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("body", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p * 32),
        ("grid", ctypes.c_uint * 3),
        ("group", ctypes.c_uint * 3),
        *((name, ctypes.c_int) for name in ("workers", "reversed", "garbage")),
        *((name, ctypes.c_int) for name in ("used_atomics", "raced_across_groups")),
        ("hazards", Event * 3),
        ("fault", Event),
    )


def describe(event: Event, dimensions: int, locate: Locate, array: str | None) -> str:
    """Put an event into words. For a SUBSCRIPT, `array` is the array's name if that is known."""
    position = tuple(event.position[:dimensions])
    thread = f"Thread {position[0] if dimensions == 1 else position}"
    verb = "writes" if event.writes else "reads"
    name, index, size = event.name.decode(errors="replace"), event.index, event.size
    match event.kind:
        case Kind.BARRIER:
            return f"Only {index} of the {size} threads of a threadgroup reach this barrier."
        case Kind.INACTIVE:
            return f"The result depends on an inactive SIMD lane. {thread} reads lane {index}."
        case Kind.SUBSCRIPT:
            length = re.search(r"\[(\d+)\]", name)  # of its type, such as 'float[4][8]'
            limit = f" for a dimension of {length[1]}" if length else ""
            array = array or ("a vector" if name.startswith("vector[") else "an array")
            return f"{thread} uses index {index} of {array}, out of bounds{limit}."
        case Kind.WILD:
            return f"{thread} {verb} out of bounds, far from any buffer."
        case Kind.DIVISION:
            return f"{thread} divides an integer by zero."
        case Kind.STACK:
            return f"{thread} overflows its stack, with a huge local array or endless recursion."
        case Kind.CRASH:
            return f"{thread} crashes with {signal.Signals(index).name}."
        case Kind.NO_RETURN:
            return f"{thread} reaches the end of a function without returning a value."
        case Kind.TOO_MUCH_MEMORY:
            return f"It declares {size:,} bytes of threadgroup memory, and Metal has 32,768."
    if event.slot >= 0:
        name, index, size = locate(event.slot, index)
    element = name + (f"[{index}]" if event.slot >= 0 else _subscripts(index, event.shape))
    access = f"{thread} {verb} {element}"
    if event.other_group != event.group:
        other = "a thread of another threadgroup"
    else:
        other = "another thread of its threadgroup, with no barrier between them"
    match event.kind:
        case Kind.OUTSIDE:
            return f"{access}, out of bounds: {name} has {count(size, 'element')}."
        case Kind.READ_ONLY:
            return f"{access}, which is constant."
        case Kind.MISALIGNED:
            return f"{access} as a wider type, which isn't aligned there. Use a packed one."
        case Kind.UNINITIALIZED:
            return f"The result depends on uninitialized memory. {access}, which nothing has set."
        case Kind.LOST_UPDATE:
            update = f"{thread} updates {element}, and so does {other}"
            return f"The result depends on thread order. {update}. Use an atomic."
    return f"The result depends on thread order. {access} in a race with {other}."


def _subscripts(index: int, shape: Sequence[int]) -> str:
    """Turn a flat index into a threadgroup variable's subscripts, such as "[1][2]"."""
    inner = ""
    for extent in filter(None, reversed(shape[1:])):
        index, rest = divmod(index, extent)
        inner = f"[{rest}]{inner}"
    return f"[{index}]{inner}" if shape[0] or index else ""
