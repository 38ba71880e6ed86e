"""This module makes the errors that a loaded trace raises for what its file doesn't hold."""

from collections.abc import Iterable, Mapping
from typing import NoReturn

from kernelext.model import Finding, Stage, Stages
from kernelext.model.trace import NotSaved


def stage(target: str, name: str) -> NotSaved:
    return _uncomputed(f"The {name} stage for {target} wasn't", target, f".stages[{name!r}]")


def kernels(target: str, findings: Iterable[Finding]) -> NotSaved:
    for finding in findings:
        if finding.kind == "unavailable":  # they were tried, and this is why they failed
            return NotSaved(finding.message)
    return _uncomputed(f"The kernels for {target} weren't", target, ".kernels")


def kernel_stage(target: str, index: int, name: str, config: str = "") -> NotSaved:
    """`config` is the path from the kernel to one of its candidates, if the stage is that one's."""
    attribute = f".kernels[{index}]{config}.stages[{name!r}]"
    return _uncomputed(f"This kernel's {name} wasn't", target, attribute)


def tuning(target: str, index: int, name: str) -> NotSaved:
    what = "configurations" if name == "configs" else "accesses"
    return _uncomputed(f"This kernel's {what} weren't", target, f".kernels[{index}].{name}")


def kernel_graph(target: str) -> NotSaved:
    return _uncomputed(f"The graph of kernels for {target} wasn't", target, ".kernel_graph")


def attribute(target: str, name: str) -> NotSaved:
    verb = "weren't" if name.endswith("s") else "wasn't"
    return _uncomputed(f"The {name} for {target} {verb}", target, f".{name}")


def passes(target: str, names: Iterable[str], computed: Mapping[str, Stage]) -> Stages:
    """Return the passes of these names, of which each that isn't in `computed` raises."""

    def missing(name: str) -> NoReturn:
        raise _uncomputed(f"The pass {name} for {target} wasn't", target, f".passes[{name!r}]")

    found = Stages(names, missing)
    found.computed |= computed
    return found


def target(name: str) -> NotSaved:
    return _uncomputed(f"The program for {name} wasn't", name, ".kernels")


def layout(label: str) -> NotSaved:
    return NotSaved(
        f"A saved trace holds no array's values. For the pattern of {label}, run the cell again."
    )


def _uncomputed(what: str, target: str, attribute: str) -> NotSaved:
    return NotSaved(
        f"{what} computed when this file was saved. Trace the cell again with -o t, "
        f"evaluate t.on({target!r}){attribute}, and then save it."
    )
