"""This module answers Inductor's questions about a device as an absent target would."""

import contextlib
import ctypes
import importlib.util
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks
from kernelext.targets.card import Card
from kernelext.targets.table import Target

_IN = "torch._inductor."
# These modules cache device properties, so their caches are cleared when the target changes.
_CACHING = ("utils", "runtime.hints", "runtime.triton_heuristics", "codegen.triton", "kernel.conv")
_DEVICE_WORDS = {"cuda", "hip", "DeviceProperties", "get_interface_for_device"}
# These modules would go on to use the GPU, so they are told that there is none.
_NOT_TOLD = (f"{_IN}fx_passes", f"{_IN}compile_fx", f"{_IN}runtime.bench")


def device(target: Target) -> Any:
    return torch.device(target.device_type, 0 if target.card else None)


@contextlib.contextmanager
def standing_in_for(target: Target) -> Iterator[None]:
    if target.card is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.ABSENT_DEVICE.replacing({"GraphLowering.constant_name": _upload}))
        stack.callback(_forget_device)
        _forget_device()
        stack.enter_context(_device_guard(device(target).type))
        for patch in (_apple if target.kind == "metal" else _gpu)(target.card):
            stack.enter_context(patch)
        yield


def constants(graph: Any) -> dict[str, Any]:
    """Return the real values of a graph's constants, by the names that the wrapper uses."""
    return {name: getattr(value, "on_host", value) for name, value in graph.constants.items()}


def _upload(graph: Any, name: str, device: Any) -> str:
    """Stand in for Inductor's copy of a constant to the device, with a fake tensor."""
    data = graph.constants[name]
    if device in (None, data.device):
        return name
    copy = f"{name}_{device.type}{device.index or 0}"
    with graph.fake_mode:
        fake = torch.empty_strided(data.shape, data.stride(), dtype=data.dtype, device=device)
    fake.on_host = getattr(data, "on_host", data)
    graph.constants[copy], graph.constant_reprs[copy] = fake, f"{device!r} {data.dtype!r}"
    return copy


def _apple(card: Card) -> list[Any]:
    # MetalKernel keeps these on the class, so one kernel's would show in all later ones.
    fresh = {"multistage_reduction_entry": [], "headers": hooks.OrderedSet(["utils"])}
    answers = {"get_core_count": lambda: card.cores, "is_macos_or_newer": lambda *version: True}
    kind = hooks.MetalKernel
    return [
        hooks.ABSENT_APPLE.replacing(answers),
        *(mock.patch.object(kind, name, v) for name, v in fresh.items() if name in vars(kind)),
    ]


def _gpu(card: Card) -> list[Any]:
    major, minor = card.capability
    is_amd = card.arch.startswith("gfx")
    properties = types.SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        gcnArchName=card.arch if is_amd else card.name,
        multi_processor_count=card.cores,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=card.threads_per_core,
        max_threads_per_block=1024,
        warp_size=card.warp_size,
        shared_memory_per_block=card.shared_bytes if is_amd else 48 * 1024,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes,
        L2_cache_size=card.l2_bytes,
        total_memory=card.memory_bytes,
    )

    def is_available() -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return asker.startswith("torch._inductor") and not asker.startswith(_NOT_TOLD)

    def answer(value: Any) -> Any:
        return staticmethod(lambda *args, **kwargs: value)

    answers = {
        "is_available": is_available,
        "CudaInterface.Worker.get_device_properties": answer(properties),
        "hip": (torch.version.hip or "7.0.0") if is_amd else None,
        "cuda": None if is_amd else torch.version.cuda or "13.0",
        "scheduler_has_triton": answer(True),
        "triton_hash_with_backend": answer(""),  # the real one asks the driver
    }
    bf16 = major >= 8
    both = {"current_device": 0, "get_device_properties": properties, "is_bf16_supported": bf16}
    for name, value in both.items():
        answers[name] = answers[f"CudaInterface.{name}"] = answer(value)
    # A ROCm build and a CUDA build have opposite defaults for these.
    config, defaults = hooks.inductor_config, {"layout_optimization": not is_amd}
    if hasattr(config, "_partitioned_scatter_default"):
        defaults["partitioned_scatter_enabled"] = is_amd
    other_build = is_amd != bool(torch.version.hip)
    patches = [hooks.ABSENT_GPU.replacing(answers), config.patch(defaults if other_build else {})]
    if importlib.util.find_spec("triton"):
        import triton
        from triton.backends.compiler import GPUTarget

        # torch asks Triton's driver, to learn which arguments a hand-written kernel writes to.
        backend = ("hip", card.arch) if is_amd else ("cuda", 10 * major + minor)
        gpu = GPUTarget(*backend, card.warp_size)
        driver = types.SimpleNamespace(get_current_target=lambda: gpu, get_benchmarker=lambda: None)
        patches.append(mock.patch.object(triton.runtime.driver, "_active", driver))
    return patches


def _forget_device() -> None:
    hooks.DeviceProperties.create.cache_clear()
    for name in _CACHING:
        for value in filter(callable, [*vars(sys.modules.get(_IN + name, sys)).values()]):
            code = getattr(getattr(value, "__wrapped__", None), "__code__", None)
            if code and hasattr(value, "cache_clear") and _DEVICE_WORDS & set(code.co_names):
                value.cache_clear()


@contextlib.contextmanager
def _device_guard(device_type: str) -> Iterator[None]:
    """Lend the device the C++ guard of `meta`, since `x[i]` needs one even on fake tensors."""
    library = next((Path(torch.__file__).parent / "lib").glob("libc10.[sd][oy]*"))
    kinds = hooks.DeviceType
    wanted, meta = int(getattr(kinds, device_type.upper())), int(kinds.Meta)
    registry = (ctypes.c_void_p * (max(wanted, meta) + 1)).in_dll(
        ctypes.CDLL(str(library)), "_ZN3c104impl26device_guard_impl_registryE"
    )
    before, registry[wanted] = registry[wanted], registry[meta]
    try:
        yield
    finally:
        registry[wanted] = before
