"""This module lets PyTorch's C++ core handle tensors that claim to be on a GPU that isn't here.

Indexing and autograd ask a device's *guard* for its streams, and autograd's engine asks the
accelerator's *hooks* whether it has started. Both are lent for a while, by swapping one pointer
each. The objects that they point to stay as they are, and nothing has to be compiled.
"""

import contextlib
import ctypes
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell import framework
from kernelext.support.errors import Unavailable

GPUS = ("cuda", "mps")
_ROOT = Path(torch.__file__).parent
_HOOKS_HEADER = _ROOT / "include/ATen/detail/AcceleratorHooksInterface.h"
_GUARD_HEADER = _ROOT / "include/c10/core/impl/DeviceGuardImplInterface.h"
_MOST_METHODS = 96  # CUDA's hooks have about 70


@functools.cache
def is_attached(kind: str) -> bool:
    """Say whether the real device can be used. `lent` asks first, while the answer is honest."""
    return kind == "cpu" or bool(getattr(torch, kind).is_available())


@contextlib.contextmanager
def lent(kind: str) -> Iterator[None]:
    """Let tensors claim to be on any GPU, and let autograd run on those of this kind."""
    hooks.ABSENT_DEVICE.require()
    _start_autograd()
    absent = [gpu for gpu in GPUS if not is_attached(gpu)]
    with contextlib.ExitStack() as stack:
        for gpu in absent:
            stack.enter_context(_pointing(_guard_slot(gpu), _guard(gpu)[0]))
        if kind in absent:
            # torch insists that just one accelerator is built in.
            for gpu in GPUS:
                stack.enter_context(_pointing(_hooks(gpu), _methods(gpu, is_built=gpu == kind)))
        yield


@contextlib.contextmanager
def _pointing(pointer: ctypes.c_void_p, at: Any) -> Iterator[None]:
    before = pointer.value
    try:
        pointer.value = at if isinstance(at, int) else ctypes.addressof(at) + 2 * _WORD
        yield
    finally:
        pointer.value = before


_WORD = ctypes.sizeof(ctypes.c_void_p)


@functools.cache
def _start_autograd() -> None:
    """Have the engine count the real devices. It does so only once, and starts threads for them."""
    with torch.inference_mode(False), torch.enable_grad(), hooks._disable_current_modes():
        torch.ones((), requires_grad=True, device="cpu").clone().backward()


def _symbol(library: str, name: str) -> Any:
    try:
        return ctypes.CDLL(str(next((_ROOT / "lib").glob(f"lib{library}.[sd][oy]*"))))[name]
    except (StopIteration, AttributeError) as error:
        raise _unknown_build(f"`{name}` in lib{library}") from error


def _unknown_build(what: str) -> Unavailable:
    release, tested = framework.installed_release("torch"), framework.tested_releases("torch")
    return Unavailable(
        f"A cell can't be traced for a GPU that isn't attached, because {release} has no {what}. "
        f"{tested}"
    )


@functools.cache
def _guard_slot(kind: str) -> ctypes.c_void_p:
    table = _symbol("c10", "_ZN3c104impl26device_guard_impl_registryE")
    start = ctypes.cast(table, ctypes.c_void_p).value or 0
    return ctypes.c_void_p.from_address(start + _WORD * int(_device_type(kind)))


def _device_type(kind: str) -> Any:
    return getattr(hooks.DeviceType, kind.upper())


@functools.cache
def _guard(kind: str) -> tuple[int, Any]:
    """Return the address of a guard with one device and one stream, and the object that owns it."""
    # `type_` runs no bytecode, so no interrupt is raised inside C++ that may not throw.
    answers = {"type_": itertools.repeat(_device_type(kind)).__next__}
    guard = type("Guard", (hooks.DeviceGuard,), answers)()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(guard))  # C++ may still hold it at exit
    # pybind11 keeps the pointer to the C++ object right after Python's own header.
    address = _read(id(guard) + object.__basicsize__)
    # Autograd puts a stream back while an exception is pending, when a call into Python would end
    # the process. The CPU's method for that does nothing.
    table, at = _copy_of_table(_read(address)), _slot(_GUARD_HEADER, "exchangeStream")
    table[2 + at] = _read(_read(_guard_slot("cpu").value or 0) + _WORD * at)
    ctypes.c_void_p.from_address(address).value = ctypes.addressof(table) + 2 * _WORD
    return address, guard


@functools.cache
def _hooks(kind: str) -> ctypes.c_void_p:
    """Return the first word of a device's hooks, which points to its table of virtual methods."""
    name = f"get{kind.upper()}Hooks"
    get = _symbol("torch_cpu", f"_ZN2at6detail{len(name)}{name}Ev")
    get.restype = ctypes.c_void_p
    return ctypes.c_void_p.from_address(get())


@functools.cache
def _methods(kind: str, is_built: bool) -> Any:
    """Copy that table, with two answers changed."""
    copy = _copy_of_table(_hooks(kind).value or 0)
    # These C functions ignore their arguments. The first returns 1, and the second 0.
    yes, no = ctypes.pythonapi.Py_IsInitialized, ctypes.CDLL(None).sched_yield
    answers = {"isBuilt": yes, "hasPrimaryContext": no} if is_built else {"isBuilt": no}
    for name, answer in answers.items():
        copy[2 + _slot(_HOOKS_HEADER, name)] = ctypes.cast(answer, ctypes.c_void_p)
    return copy


def _copy_of_table(address: int) -> Any:
    """Copy a table of virtual methods, with the two words before it that describe the class."""
    table = ctypes.c_void_p * (2 + _MOST_METHODS)
    copy = table.from_buffer_copy(table.from_address(address - 2 * _WORD))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    return copy


def _slot(header: Path, method: str) -> int:
    """Return a virtual method's place in its table, which follows the order in the header."""
    names = re.findall(r"^\s*virtual [^(]*?(~?\w+)\(", header.read_text(), re.MULTILINE)
    if method not in names:
        raise _unknown_build(f"`{method}` in {header.name}")
    before = names[: names.index(method)]
    return len(before) + sum(name.startswith("~") for name in before)  # a destructor takes two


def _read(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0
