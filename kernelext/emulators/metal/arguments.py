"""This module turns a launch's arguments into buffers, as `torch.mps.compile_shader` does."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelext.support.errors import UsageError

_CASTS = {"fp16": "float16", "bf16": "bfloat16"}
_CASTS |= {name: name for name in ("int32", "int16", "int8", "uint8")}


@dataclass
class Buffer:
    """A Buffer is bytes `start` to `stop` of one of the launch's memories."""

    memory: int
    start: int
    stop: int
    dtype: str
    itemsize: int
    from_python: bool = False


@dataclass
class Call:
    memories: list[np.ndarray]  # as bytes; tensors that overlap share one
    alignments: list[int]  # each memory's address, modulo 64
    arguments: list[Buffer | list[Buffer]]  # a list is passed as its buffers' addresses
    threads: tuple[int, ...]
    group_size: tuple[int, ...] | None
    error_index: int | None


def prepare(
    arguments: tuple[Any, ...],
    threads: Any = None,
    group_size: Any = None,
    arg_casts: str | dict[int, str] | None = None,
    error_buf_idx: int | None = None,
) -> Call:
    """Check a launch's arguments and return its Call, whose memories are views of the tensors."""
    import torch

    if not isinstance(arg_casts, str | dict | None):
        raise UsageError(f"arg_casts is a string or a dict, not {type(arg_casts).__name__}.")
    if error_buf_idx is not None and error_buf_idx not in range(len(arguments) + 1):
        raise UsageError(f"error_buf_idx is a buffer's index, not {error_buf_idx!r}.")
    tensors: list[tuple[Buffer, Any]] = []

    def buffer(tensor: Any, at: int, from_python: bool = False) -> Buffer:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"Argument {at} must be all dense tensors, or all numbers.")
        if not tensor.is_cpu:
            where = tensor.device
            raise UsageError(f"Argument {at} is on {where}. The emulator takes CPU tensors.")
        if tensor.dtype in (torch.float64, torch.complex128):
            raise UsageError(f"Argument {at} is {tensor.dtype}, and Metal has no float64.")
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size, start = tensor.element_size(), tensor.data_ptr()
        stop = start + (last + 1) * size * bool(tensor.numel())
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors.append((Buffer(0, start, stop, dtype, size, from_python), tensor))
        return tensors[-1][0]

    bound: list[Buffer | list[Buffer]] = []
    for at, value in enumerate(arguments):
        values = list(value) if isinstance(value, list | tuple) else [value]
        cast = arg_casts.get(at) if isinstance(arg_casts, dict) else arg_casts
        if isinstance(value, torch.Tensor):
            bound.append(buffer(value, at))
            threads = value.numel() if threads is None else threads
        elif values and isinstance(values[0], torch.Tensor):
            bound.append([buffer(each, at) for each in values])
        elif values and all(isinstance(each, int | float) for each in values):
            if cast and cast not in _CASTS:
                raise UsageError(f"Unknown cast {cast!r}. Choose from: {', '.join(_CASTS)}.")
            is_float = isinstance(values[0], float)  # torch goes by the first number
            if not is_float and any(isinstance(each, float) for each in values):
                raise UsageError(
                    f"Argument {at} starts with an int, so torch refuses the floats in it. "
                    f"Write the first as {float(values[0])}."
                )
            if not (is_float or all(-(2**63) <= each < 2**63 for each in values)):
                raise UsageError(f"Argument {at} doesn't fit in 64 bits.")
            dtype = torch.float32 if is_float else torch.int64
            numbers = torch.tensor(values, dtype=dtype, device="cpu")
            numbers = numbers.to(getattr(torch, _CASTS[cast])) if cast else numbers
            bound.append(buffer(numbers, at, from_python=True))
        else:
            what = f"a {type(value).__name__}" if values else "empty"
            takes = "A kernel takes tensors, numbers, and lists of either."
            raise UsageError(f"Argument {at} is {what}. {takes}")
    if threads is None:
        raise UsageError("With no tensor to take its size from, a launch needs threads=.")
    grid = _sizes("threads", threads, 0)
    group = None if group_size is None else _sizes("group_size", group_size, 1)
    if group and len(group) != len(grid):
        raise UsageError(f"threads={grid} and group_size={group} differ in their dimensions.")
    memories = _share(tensors)
    return Call(memories, [m.ctypes.data % 64 for m in memories], bound, grid, group, error_buf_idx)


def _sizes(name: str, given: Any, least: int) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, list | tuple) else (given,)
    whole = all(isinstance(size, int | np.integer) and size >= least for size in sizes)
    if not (whole and 0 < len(sizes) < 4):
        raise UsageError(f"{name} is one to three integers of at least {least}, not {given!r}.")
    return tuple(map(operator.index, sizes))


def _share(tensors: list[tuple[Buffer, Any]]) -> list[np.ndarray]:
    """Give each run of overlapping buffers one memory, and make their addresses offsets into it."""
    import torch

    runs: list[tuple[Any, list[Buffer]]] = []
    for buffer, tensor in sorted(tensors, key=lambda pair: pair[0].start):
        if runs and buffer.start < min(buffer.stop, max(other.stop for other in runs[-1][1])):
            runs[-1][1].append(buffer)
        else:
            runs.append((tensor.untyped_storage(), [buffer]))
    memories = []
    for storage, buffers in runs:
        start, stop = buffers[0].start, max(buffer.stop for buffer in buffers)
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        memories.append(whole[start - storage.data_ptr() :][: stop - start])
        for buffer in buffers:
            buffer.memory = len(memories) - 1
            buffer.start, buffer.stop = buffer.start - start, buffer.stop - start
    return memories
