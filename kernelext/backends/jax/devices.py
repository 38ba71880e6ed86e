"""This module lists JAX's devices under the names that the magics take."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from kernelext.backends.jax import hooks
from kernelext.model import Device
from kernelext.targets.card import Card

# Each of Apple's plugins has its own platform name, in its own letter case.
_KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "rocm": "cuda"}
_KINDS |= dict.fromkeys(("mps", "metal", "mtl", "mlx"), "mps")


class Attached(NamedTuple):
    description: str
    platform: str
    device: Any


def attached() -> dict[str, Attached]:
    """Return every back end's devices by name, since a plugin may leave the CPU as the default."""
    return {
        f"{_KINDS[platform.lower()]}:{index}": Attached(device.device_kind, platform, device)
        for platform, client in hooks.backends().items()
        if platform.lower() in _KINDS
        for index, device in enumerate(client.local_devices())
    }


def kind_of(platform: str) -> str:
    return _KINDS.get(platform.lower(), platform)


def names() -> list[str]:
    return list(attached())


def name_of(devices: Collection[Any]) -> str:
    """Return one name for a mesh's devices, such as "cpu:0-7" or "cuda:0,2"."""
    used = [name.partition(":") for name, entry in attached().items() if entry.device in devices]
    numbers = [int(number) for _, _, number in used]
    is_range = len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    spelled = f"{numbers[0]}-{numbers[-1]}" if is_range else ",".join(map(str, numbers))
    return f"{used[0][0]}:{spelled}"


def live_arrays() -> list[Any]:
    """Return the live arrays of every back end. `jax.live_arrays()` has only the default one's."""
    return [array for client in hooks.backends().values() for array in client.live_arrays()]


def describe() -> list[Device]:
    return [Device("jax", name, entry.description) for name, entry in attached().items()]


def card(name: str) -> Card:
    """Return a Card with just a name, architecture and cores. XLA asks the device for the rest."""
    description, platform, device = attached()[name]
    capability = str(getattr(device, "compute_capability", "apple"))
    arch = f"sm_{capability.replace('.', '')}" if platform == "cuda" else capability
    return Card(description, arch, getattr(device, "core_count", 0))


def is_started() -> bool:
    return bool(hooks.backends_are_initialized())


def environment() -> dict[str, str]:
    """Return the variables that another process needs to see the same devices as this one."""
    values = {name: jax.config.values[name] for name in ("jax_platforms", "jax_num_cpu_devices")}
    return {name.upper(): str(value) for name, value in values.items() if value not in (None, -1)}


def probe() -> list[Device]:
    # Only one process may hold a TPU, and its library calls out to the network as it loads.
    hooks._backend_factories.pop("tpu", None)
    return describe()
