"""This module finds how full each device is, without importing a framework or starting a GPU."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

import psutil

from kernelext.model.run import Memory
from kernelext.support.errors import first_line
from kernelext.support.wording import count

_QUERY = ("--query-gpu=index,memory.used,memory.total,name", "--format=csv,noheader,nounits")


def survey() -> tuple[Memory, ...]:
    """Return the machine's devices, and then what each started framework holds on them."""
    rows: list[Memory] = []
    for name, read in {"host": _host, "NVIDIA": _nvidia, "JAX": _jax, "PyTorch": _torch}.items():
        try:
            rows += read()
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            rows.append(Memory(name, "could not be read", note=first_line(error)))
    return tuple(rows)


def _host() -> Iterator[Memory]:
    whole, own = psutil.virtual_memory(), psutil.Process().memory_info().rss
    yield Memory("host", f"{os.cpu_count()} CPUs", whole.total - whole.available, whole.total, own)


def _nvidia() -> Iterator[Memory]:
    """Ask nvidia-smi, which makes no CUDA context and counts every process and every card."""
    if not (tool := shutil.which("nvidia-smi")):
        return
    done = subprocess.run([tool, *_QUERY], capture_output=True, text=True, timeout=5)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    for fields in (line.split(", ", 3) for line in done.stdout.splitlines()):
        if len(fields) == 4:  # it prints its warnings among the rows
            used, total = (int(n) * 2**20 if n.isdigit() else None for n in fields[1:3])
            yield Memory(f"GPU {fields[0]}", fields[3], used, total)


def _jax() -> Iterator[Memory]:
    if not (jax := sys.modules.get("jax")):
        return
    from kernelext.backends.jax import devices as jax_devices

    attached = jax_devices.attached() if jax_devices.is_started() else {}
    for name, (description, platform, device) in attached.items():
        if platform != "cpu":
            stats = device.memory_stats() or {}
            used, limit = stats.get("bytes_in_use"), stats.get("bytes_limit")
            yield Memory(f"JAX {name}", description, used, limit)
    if cpus := [name for name in attached if name.startswith("cpu")]:
        used = sum(array.nbytes for array in jax.live_arrays("cpu"))
        yield Memory("JAX cpu", count(len(cpus), "device"), used)


def _torch() -> Iterator[Memory]:
    if not (torch := sys.modules.get("torch")):
        return
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        card, used = torch.cuda.get_device_properties(index), torch.cuda.memory_allocated(index)
        yield Memory(f"PyTorch cuda:{index}", card.name, used, card.total_memory)
    if torch.backends.mps.is_available():
        used, limit = torch.mps.current_allocated_memory(), torch.mps.recommended_max_memory()
        yield Memory("PyTorch mps:0", "Apple GPU", used, limit)
