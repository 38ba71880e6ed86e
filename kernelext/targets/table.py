"""The devices that kernels can be generated for."""

from dataclasses import dataclass

from kernelext.errors import Unavailable, unknown
from kernelext.runtime import devices


@dataclass(frozen=True)
class Target:
    name: str
    kind: str  # "cpu", "cuda" or "metal"


TARGETS = {
    target.name: target
    for target in (Target("cpu", "cpu"), Target("cuda", "cuda"), Target("metal", "metal"))
}
_DEVICE = {"cpu": "cpu", "cuda": "cuda", "metal": "mps"}


def check(name: str) -> None:
    if name not in TARGETS:
        raise unknown("target", name, TARGETS)


def resolve(name: str | None, framework: str) -> Target:
    """The named target, or that of the best attached device."""
    attached = devices.kinds(framework)
    name = name or next(n for n in ("cuda", "metal", "cpu") if _DEVICE[n] in attached)
    check(name)
    if _DEVICE[name] not in attached:
        raise Unavailable(f"No {name} device is attached.")
    return TARGETS[name]
