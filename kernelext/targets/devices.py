"""This module checks device names, and finds the devices that this machine has."""

import re

from kernelext.cell.framework import TITLES, backend
from kernelext.support.errors import Unavailable, unknown
from kernelext.targets.card import Card

KINDS = ("cuda", "mps", "cpu", "lazy")  # the best first


def names(framework: str) -> list[str]:
    """Return the attached devices' names, such as "cpu:0". For JAX, this starts its back ends."""
    return list(backend(framework, "devices").names())


def kinds(framework: str) -> set[str]:
    return {name.partition(":")[0] for name in names(framework)}


def card(name: str, framework: str) -> Card:
    result: Card = backend(framework, "devices").card(name)
    return result


def check(name: str) -> None:
    if not re.fullmatch(rf"({'|'.join(KINDS)})(:\d+)?", name):
        kind, colon, index = name.partition(":")
        alias = {"gpu": "cuda", "metal": "mps"}.get(kind.lower())
        raise unknown("device", name, [alias + colon + index] if alias else KINDS)


def resolve(name: str | None, framework: str) -> str:
    """Return the named device with its index, or by default the best. It never substitutes."""
    present = names(framework)
    if not present:
        raise Unavailable(f"{TITLES[framework]} has no CPU or GPU here. Add cpu to JAX_PLATFORMS.")
    if name is None:
        return next(f"{kind}:0" for kind in KINDS if f"{kind}:0" in present)
    kind, _, index = name.partition(":")
    if (full := f"{kind}:{int(index or 0)}") not in present:
        others = ", ".join(present)
        raise Unavailable(f"{TITLES[framework]} has no device {name} here. It has: {others}.")
    return full
