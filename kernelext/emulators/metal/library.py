"""This module loads compiled Metal, and launches its kernels on copies of their buffers."""

import _ctypes
import ctypes
import functools
import math
import weakref
from typing import Any

import numpy as np

from kernelext.emulators.fault import Fault
from kernelext.emulators.metal import build, diagnostics, events
from kernelext.emulators.metal.arguments import Buffer, Call
from kernelext.emulators.metal.binding import Binding, Parameter
from kernelext.emulators.metal.build import Toolchain
from kernelext.emulators.metal.events import Event, Kind, Launch
from kernelext.emulators.metal.translate import Signature, array_at
from kernelext.support.cores import usable_cores
from kernelext.support.errors import Unavailable, UsageError

MOST_THREADS = 2**31 - 1
# Undefined memory is zero in the first run. These bytes make it a huge number of either sign.
_GARBAGE = (0x7B, 0xFB)
_FAULT_KINDS = {Kind.TOO_MUCH_MEMORY: "invalid", Kind.STACK: "unsupported"}
_runtimes: list[ctypes.CDLL] = []  # at most one, as every kernel links to the first that is loaded


def _load_runtime(tools: Toolchain) -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(tools.runtime()), ctypes.RTLD_GLOBAL)
    runtime.emu_place.restype = ctypes.c_void_p
    runtime.emu_place.argtypes = [ctypes.c_uint, ctypes.c_size_t, *[ctypes.c_uint] * 3]
    runtime.emu_dispatch.restype = ctypes.c_bool
    return runtime


class Library:
    def __init__(self, source: str, tools: Toolchain) -> None:
        if not _runtimes:
            _runtimes.append(_load_runtime(tools))
        self._source, self._tools = source, tools
        self._path, found = tools.kernels(source)
        try:
            self._library = ctypes.CDLL(str(self._path))
        except OSError as error:
            raise diagnostics.load_error(error) from None
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False
        self.signatures = {signature.name: signature for signature in found}

    def launch(self, name: str, call: Call) -> dict[int, np.ndarray]:
        """Run a kernel, and return each writable memory's bytes, valid until the next launch."""
        signature = self.signatures[name]
        describe = self._library[f"emu_describe_{name}"]
        describe.restype = ctypes.POINTER(Parameter)
        binding = Binding(signature, describe(), call)
        grid, group = _geometry(signature, call)
        if not math.prod(grid):
            return {}
        slots = [_place(slot, binding, call) for slot in range(len(call.memories))]
        body = ctypes.cast(self._library[f"emu_run_{name}"], ctypes.c_void_p)
        # A small grid uses one core, since starting another costs more than a few threadgroups.
        cores = usable_cores() if math.prod(grid) > 1024 else 1

        def run(**how: int) -> Launch:
            launch = Launch(body, grid=grid, group=group, **{"workers": cores, **how})
            binding.load(slots, launch.buffers)
            if not _runtimes[0].emu_dispatch(ctypes.byref(launch)):
                raise Unavailable("The Metal emulator can't get memory for its threads.")
            return launch

        def fault(event: Event) -> Fault:
            self._tools.kernels(self._source)  # its files may have left the cache since
            kind = _FAULT_KINDS.get(Kind(event.kind), "undefined")
            cpp = self._path.with_name("kernel.cpp").read_text("utf-8")
            array = array_at(cpp, event.line, event.column) if event.line else None
            message = events.describe(event, len(call.threads), binding.locate, array)
            line = self._tools.line_at(self._path, [*filter(None, event.frames)])
            return Fault(kind, message, line, name)

        first = run()
        if message := binding.reported(slots):
            raise Fault("assertion", message, None, name)
        if first.fault.happened:
            raise fault(first.fault)
        written = {slot: slots[slot] for slot in binding.written}
        hazards = [event for event in first.hazards if event.happened]
        if not hazards:
            return written

        # Many races are harmless, as when all threads store the same value. So see if it matters.
        alone = {"workers": 1} if first.raced_across_groups or first.used_atomics else {}
        if alone and cores > 1:
            run(**alone)
        written = {slot: memory.copy() for slot, memory in written.items()}
        for event in hazards:
            trials = [{"garbage": byte} for byte in _GARBAGE]
            for how in [{"reversed": 1}] if event.kind == Kind.RACE else trials:
                failed = run(**alone, **how).fault.happened
                if failed or not all(
                    _same(before, slots[slot], binding.written[slot], first.used_atomics)
                    for slot, before in written.items()
                ):
                    raise fault(event)
        return written


_library = functools.lru_cache(maxsize=32)(Library)


def load(source: str, tools: Toolchain | None = None) -> Library:
    return _library(source, tools or build.toolchain())


def signatures(source: str, tools: Toolchain | None = None) -> list[Signature]:
    return list(load(source, tools).signatures.values())


def launch(
    source: str, name: str, call: Call, tools: Toolchain | None = None
) -> dict[int, np.ndarray]:
    """Run a kernel for a caller in another process, and return only the memories that changed."""
    given = dict(enumerate(call.memories))
    written = load(source, tools).launch(name, call)
    return {i: new for i, new in written.items() if i in given and _differ(new, given[i])}


def _differ(a: np.ndarray, b: np.ndarray, step: int = 2**18) -> bool:
    """Compare two arrays a piece at a time, since most outputs differ in the first piece."""
    return any((a[at : at + step] != b[at : at + step]).any() for at in range(0, len(a), step))


def _geometry(signature: Signature, call: Call) -> tuple[Any, Any]:
    grid, most = (*call.threads, 1, 1)[:3], min(signature.most_threads, 1024)
    group = (*(call.group_size or [max(1, min(grid[0], most))]), 1, 1)[:3]
    if (size := math.prod(group)) > most:
        name = signature.name
        raise UsageError(f"A threadgroup of {name} has at most {most} threads, not {size}.")
    if math.prod(grid) > MOST_THREADS:
        raise UsageError(f"The emulator runs up to 2**31 threads, not {math.prod(grid):,}.")
    return grid, group


def _place(slot: int, binding: Binding, call: Call) -> np.ndarray:
    size, written = len(call.memories[slot]), binding.written.get(slot)
    itemsize = min(written.itemsize, 4) if written else 1
    address = _runtimes[0].emu_place(slot, size, call.alignments[slot], itemsize, bool(written))
    if not address:
        raise Unavailable(f"The Metal emulator can't get memory for a buffer of {size:,} bytes.")
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _same(a: np.ndarray, b: np.ndarray, buffer: Buffer, used_atomics: bool) -> bool:
    """Compare two runs' bytes, allowing for atomic additions that round in another order."""
    if np.array_equal(a, b):
        return True
    if not used_atomics or "float" not in buffer.dtype:
        return False
    if buffer.dtype == "bfloat16":
        a, b = ((each.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for each in (a, b))
    else:
        a, b = a.view(buffer.dtype), b.view(buffer.dtype)
    tolerance = 1e-4 if buffer.itemsize == 4 else 0.1
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
