"""This module lists PyTorch's devices, under the names that the magics take."""

import functools

import torch

from kernelext.backends.torch import hooks
from kernelext.model import Device
from kernelext.targets.card import Card


def names() -> list[str]:
    # The count comes from NVML, which also lists a card whose driver is too old for this build.
    count = torch.cuda.device_count()
    cuda = [f"cuda:{index}" for index in range(count) if torch.cuda.is_available()]
    return [*cuda, *["mps:0"] * torch.backends.mps.is_available(), "cpu:0", "lazy:0"]


def describe() -> list[Device]:
    def description(name: str) -> str:
        kind = name.partition(":")[0]
        if kind == "cuda":
            card = torch.cuda.get_device_properties(name)
            return f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
        if kind == "cpu":
            return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        if kind == "mps":
            return str(torch.backends.mps.get_name())
        return "lazy tensors, run by TorchScript on the CPU"

    return [Device("torch", name, description(name)) for name in names()]


probe = describe


def card(name: str) -> Card:
    if name.startswith("mps"):
        return Card(torch.backends.mps.get_name(), "apple", torch.backends.mps.get_core_count())
    gpu = torch.cuda.get_device_properties(name)
    return Card(
        gpu.name,
        gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
        gpu.multi_processor_count,
        gpu.max_threads_per_multi_processor,
        gpu.warp_size,
        gpu.shared_memory_per_block if torch.version.hip else gpu.shared_memory_per_block_optin,
        gpu.L2_cache_size,
        gpu.total_memory,
    )


def is_started() -> bool:
    """Say whether `describe` would start no card. Counting them starts none."""
    return bool(torch.cuda.is_initialized() or not torch.cuda.device_count())


def environment() -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))


def device(name: str) -> torch.device:
    if name.startswith("lazy"):
        _start_lazy_backend()
    return torch.device("cpu" if name.startswith("cpu") else name)


@functools.cache
def _start_lazy_backend() -> None:

    # It may be started only once in a process, and the user may have done so.
    if not hooks._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "Lazy"):
        hooks.ts_backend.init()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
    elif device.type == "lazy":
        hooks.mark_step()
        hooks.wait_device_ops()
