"""This module defines the results of `%devices` and `%%run_on`, and a device's memory in use."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from kernelext.model.result import Result
from kernelext.model.source import Finding


@dataclass(frozen=True)
class Run(Result):
    """A Run says what `%%run_on` did. Times are wall-clock; `run_seconds` waits for the device."""

    framework: str
    device: str
    backend: str  # "jax.jit", "torch.compile", "eager", ...
    compile_seconds: float = field(repr=False)
    run_seconds: float = field(repr=False)
    findings: tuple[Finding, ...] = ()
    host: str | None = field(default=None, repr=False)  # the engine's machine, under `--on`

    # `%%run_on` displays its receipt itself. As a cell's value, a Run shows its repr.
    _ipython_display_: ClassVar[Any] = None


@dataclass(frozen=True)
class Memory:
    """Memory says how full a device is, in bytes. A figure is None if nothing reports it."""

    name: str
    description: str
    used: int | None = None
    total: int | None = None
    own: int | None = None  # this process's part of `used`
    note: str = ""


@dataclass(frozen=True)
class Device:
    framework: str
    name: str  # what `%%run_on` takes
    description: str


@dataclass(frozen=True)
class Need:
    """A Need is a part of a target that can't be had on this machine."""

    part: str
    reason: str
    command: str | None = None  # None if nothing can be installed to get it


@dataclass(frozen=True)
class Support:
    """Support says what one framework's target lacks here. With no needs, it is complete."""

    framework: str
    target: str
    needs: tuple[Need, ...]


@dataclass(frozen=True)
class Devices(Result):
    """Devices lists the devices and targets that can be used on one machine."""

    rows: tuple[Device, ...]
    notes: tuple[tuple[str, str], ...]  # each framework and tool, with its version and state
    findings: tuple[Finding, ...] = ()
    as_text: bool = field(default=False, repr=False, compare=False)
    targets: tuple[Support, ...] = ()
    host: str | None = field(default=None, repr=False)  # the engine's machine, under `--on`
