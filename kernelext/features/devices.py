"""This module finds the devices that `%devices` lists."""

import importlib.metadata
import sys
from typing import Any

from kernelext.cell.framework import TITLES, backend, is_installed, missing
from kernelext.features import engine
from kernelext.model import Device, Devices
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.targets import needs
from kernelext.worker import Worker


def survey(as_text: bool = False, on: Any = None) -> Devices:
    """List what can run here, asking in another process if a framework hasn't started its devices.

    Starting them in the notebook's kernel would fix JAX's device count, and claim GPU memory.
    """
    if on is not None:
        there: Devices = engine.load().devices(on, as_text)
        return there
    rows: list[Device] = []
    notes = []
    for framework, title in TITLES.items():
        if not is_installed(framework):
            notes.append((framework, missing(framework)))
            continue
        version = importlib.metadata.version(framework)
        module = backend(framework, "devices") if framework in sys.modules else None
        if module and module.is_started():
            rows += module.describe()
            notes.append((framework, version))
            continue
        progress.step(f"Asking {title} for its devices")
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        probe = Worker(environment | (module.environment() if module else {}))
        try:
            rows += probe.call(f"kernelext.backends.{framework}.devices:probe")
            notes.append((framework, version))
        except Unavailable as error:
            notes.append((framework, f"{version}, which could not list its devices. {error}"))
        finally:
            probe.stop()
    return Devices(tuple(rows), (*notes, *needs.versions()), (), as_text, (*needs.targets(rows),))
