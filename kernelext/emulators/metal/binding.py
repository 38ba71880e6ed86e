"""This module matches a launch's arguments to a kernel's parameters, and refuses a misfit."""

import ctypes
from typing import Any

import numpy as np

from kernelext.emulators.metal.arguments import Buffer, Call
from kernelext.emulators.metal.translate import Signature
from kernelext.support.errors import UsageError
from kernelext.support.wording import count

MOST_MEMORIES = 128
# c10::metal::ErrorMessages is a count, then 30 records of a file, function, message and line.
_ERROR_BYTES, _FIRST_MESSAGE = 4 + 30 * 512, slice(4 + 256, 4 + 256 + 250)


class Parameter(ctypes.Structure):
    """This mirrors the C++ struct `emu::Parameter`."""

    _fields_ = tuple(
        (name, ctypes.c_int) for name in ("kind", "scalar_size", "size", "writable", "is_reference")
    )


class Binding:
    """A Binding says which buffer each parameter gets in one launch, and which may be written."""

    def __init__(self, signature: Signature, types: Any, call: Call) -> None:
        self._call = call
        self._names: dict[int, list[tuple[str, Buffer]]] = {}
        self._tables: list[tuple[int, list[Buffer]]] = []
        self._bound: dict[int, Buffer] = {}
        self.written: dict[int, Buffer] = {}  # by memory
        arguments = list(call.arguments)
        self._errors = None if call.error_index is None else self._extra(_ERROR_BYTES)
        if self._errors and call.error_index is not None:
            arguments[call.error_index : call.error_index + 1] = [self._errors]
        numbered = enumerate(signature.parameters)
        buffers = {i: (name, types[at]) for at, (name, i, _) in numbered if isinstance(i, int)}
        expected = max(buffers, default=-1) + 1
        if len(arguments) != expected:
            names = ", ".join(buffers[i][0] if i in buffers else "_" for i in range(expected))
            takes = f"{signature.name}({names}) takes {count(expected, 'argument')}"
            raise UsageError(f"{takes}, and got {len(arguments)}.")
        for index, (name, parameter) in buffers.items():
            argument = arguments[index]
            if isinstance(argument, list):
                for at, each in enumerate(argument):
                    self._add(f"{name}[{at}]", each, writable=True)
                table = self._extra(8 * len(argument))
                self._tables.append((table.memory, argument))
                argument = table
            _check_type(f"`{name}` of {signature.name}", parameter, argument)
            self._add(name, argument, parameter.writable)
            self._bound[index] = argument
        if len(call.memories) > MOST_MEMORIES:
            raise UsageError(f"The emulator takes up to {MOST_MEMORIES} tensors in a launch.")

    def load(self, slots: list[np.ndarray], addresses: Any) -> None:
        """Fill the runtime's copies of the memories, and say where each buffer is."""
        for slot, memory in zip(slots, self._call.memories, strict=True):
            slot[:] = memory
        for table, buffers in self._tables:
            pointers = [slots[b.memory].ctypes.data + b.start for b in buffers]
            slots[table].view(np.uint64)[:] = pointers
        for index, buffer in self._bound.items():
            addresses[index] = slots[buffer.memory].ctypes.data + buffer.start

    def locate(self, memory: int, byte: int) -> tuple[str, int, int]:
        """Return the nearest buffer's name, the index of this byte's element, and its length."""
        name, buffer = min(
            self._names.get(memory, [("no buffer", Buffer(0, 0, 0, "uint8", 1))]),
            key=lambda pair: max(pair[1].start - byte, byte - pair[1].stop + 1, 0),
        )
        size = buffer.itemsize
        return name, (byte - buffer.start) // size, (buffer.stop - buffer.start) // size

    def reported(self, slots: list[np.ndarray]) -> str | None:
        """Return the first message that the kernel gave to TORCH_REPORT_ERROR, if any."""
        if not (self._errors and slots[self._errors.memory][:4].any()):
            return None
        text = slots[self._errors.memory][_FIRST_MESSAGE].tobytes()
        return text.partition(b"\0")[0].decode(errors="replace")

    def _extra(self, size: int) -> Buffer:
        self._call.memories.append(np.zeros(size, np.uint8))
        self._call.alignments.append(0)
        return Buffer(len(self._call.memories) - 1, 0, size, "uint8", 1)

    def _add(self, name: str, buffer: Buffer, writable: bool) -> None:
        self._names.setdefault(buffer.memory, []).append((name, buffer))
        if writable:
            self.written[buffer.memory] = buffer


def _check_type(what: str, parameter: Parameter, buffer: Buffer) -> None:
    """Refuse a buffer of the wrong dtype, whose bytes Metal would read as they are."""
    kind, size = chr(parameter.kind), parameter.scalar_size
    if kind == "?" or (kind, size) == ("i", 1) or buffer.dtype == "uint8":
        return  # a struct, or raw bytes
    wanted = "bfloat16" if kind == "E" else f"{'float' if kind == 'f' else 'int'}{8 * size}"
    given = {"complex64": "float32", "complex32": "float16"}.get(buffer.dtype, buffer.dtype)
    # The first bytes of one int64 are the same number as a narrower integer.
    one_int = given == "int64" and buffer.stop - buffer.start == 8 and parameter.size == size
    if given.removeprefix("u") == wanted or (kind == "i" and one_int and not parameter.writable):
        return
    if not buffer.from_python:
        hint = f"Convert the tensor, or pass .view(torch.{wanted}) for its bits."
    elif wanted == "float32":
        hint = "Pass a float, such as 2.0."
    elif kind == "i" and "float" in given:
        hint = "Pass an int."
    else:
        cast = {"float16": "fp16", "bfloat16": "bf16"}.get(wanted, wanted)
        hint = f"Pass arg_casts={cast!r}, or a dict of casts by position."
    raise UsageError(f"{what} holds {wanted}, and got {buffer.dtype}. {hint}")
