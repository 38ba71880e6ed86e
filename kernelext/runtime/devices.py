"""Device names, and what can run here."""

import importlib
import importlib.metadata
import re
import sys
from types import ModuleType

from kernelext import progress
from kernelext.cell.framework import TITLES, is_installed, missing
from kernelext.errors import Unavailable, unknown
from kernelext.model import Device, Devices
from kernelext.runtime.card import Card
from kernelext.worker import Worker

KINDS = ("cuda", "mps", "cpu", "lazy")  # the best first


def _module(framework: str) -> ModuleType:
    return importlib.import_module(f"kernelext.runtime.{framework}_devices")


def names(framework: str) -> list[str]:
    """Such as "cpu:0". For JAX, this starts its back ends."""
    return list(_module(framework).names())


def kinds(framework: str) -> set[str]:
    return {name.partition(":")[0] for name in names(framework)}


def card(name: str, framework: str) -> Card:
    result: Card = _module(framework).card(name)
    return result


def check(name: str) -> None:
    if not re.fullmatch(rf"({'|'.join(KINDS)})(:\d+)?", name):
        kind, colon, index = name.partition(":")
        alias = {"gpu": "cuda", "metal": "mps"}.get(kind.lower())
        raise unknown("device", name, [alias + colon + index] if alias else KINDS)


def resolve(name: str | None, framework: str) -> str:
    """The named device with its index, or the best one. Never another in its place."""
    present = names(framework)
    if not present:
        raise Unavailable(f"{TITLES[framework]} has no CPU or GPU here. Add cpu to JAX_PLATFORMS.")
    if name is None:
        return next(f"{kind}:0" for kind in KINDS if f"{kind}:0" in present)
    kind, _, index = name.partition(":")
    if (full := f"{kind}:{int(index or 0)}") not in present:
        raise Unavailable(
            f"{TITLES[framework]} has no device {name} here. It has: {', '.join(present)}."
        )
    return full


def survey() -> Devices:
    """A framework that hasn't started its devices is asked in another process.

    Starting them here would fix JAX's device count, and claim GPU memory.
    """
    from kernelext.targets import needs  # whose table imports this module

    rows: list[Device] = []
    notes = []
    for framework, title in TITLES.items():
        if not is_installed(framework):
            notes.append((framework, missing(framework)))
            continue
        version = importlib.metadata.version(framework)
        module = _module(framework) if framework in sys.modules else None
        if module and module.is_started():
            rows += module.describe()
            notes.append((framework, version))
            continue
        progress.step(f"Asking {title} for its devices")
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        probe = Worker(environment | (module.environment() if module else {}))
        try:
            rows += probe.call(f"kernelext.runtime.{framework}_devices:probe")
            notes.append((framework, f"{version}, not started in this kernel"))
        except Unavailable as error:
            notes.append((framework, f"{version}, which could not list its devices. {error}"))
        finally:
            probe.stop()
    return Devices(tuple(rows), (*notes, *needs.versions()), targets=(*needs.targets(rows),))
