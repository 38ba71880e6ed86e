"""This module has the rules for the equations that make, read, write and end Refs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelext.backends.jax.refs import argument_names, created_name
from kernelext.features.refs import values
from kernelext.features.refs.indexing import Mode, Reached, reach
from kernelext.features.refs.machine import Machine, Rule
from kernelext.features.refs.tape import Site, Tape, View
from kernelext.model.refs import Event
from kernelext.model.versions import NOWHERE


def read(tape: Tape, site: Site, view: View, transforms: Sequence[Any], mask: Any = None) -> Any:
    found = _reach(site, view, transforms, "strict" if tape.strict else "read", mask)
    tape.check(site, found, "read")
    _record(tape, site, found, "read")
    return _take(found)


def write(
    tape: Tape,
    site: Site,
    view: View,
    transforms: Sequence[Any],
    value: Any,
    mask: Any = None,
    combine: np.ufunc | None = None,
) -> Any:
    """Write, or with `combine` accumulate. Return the old values if the program uses them."""
    found = _reach(site, view, transforms, "strict" if tape.strict else "write", mask)
    at, memory = found.selection, view.buffer.memory
    new = values.stored(value)
    new = new if new.shape == at.positions.shape else np.broadcast_to(new, at.positions.shape)
    kind = "accumulate" if combine else "write"
    tape.check(site, found, "atomic" if site.eqn.primitive.name.startswith("atomic") else kind, new)
    old = None
    if site.is_used:
        old = _take(_reach(site, view, transforms, "read", mask) if found.stray else found)
    typed, nowhere = memory.view(found.dtype or memory.dtype), memory[NOWHERE:].copy()
    with np.errstate(all="ignore"):  # XLA overflows quietly
        if combine is None:
            at.put(typed, new)
        elif at.strided:
            at.put(typed, combine(at.take(typed), new))
        else:
            combine.at(typed, at.positions.ravel(), new.ravel())
    memory[NOWHERE:] = nowhere
    event = _record(tape, site, found, kind)
    if not (combine or at.strided or site.backward or tape.strict):
        _check_repeats(tape, event)
    return old


def contents(view: View) -> Any:
    """Return the last contents of a Ref that has ended, which then count as read."""
    buffer = view.buffer
    buffer.outlives = True
    return values.loaded(buffer.history.unpadded(buffer.memory), buffer.dtype)


def _reach(site: Site, view: View, transforms: Sequence[Any], mode: Mode, mask: Any) -> Reached:
    mode = mode if mask is None or mode == "strict" else "masked"
    found = reach(view, transforms, mode, site.literals)
    if found.stray:
        strays = (found.positions == NOWHERE) & (True if mask is None else np.asarray(mask))
        if mask is not None:
            found.stray = "the mask doesn't exclude it" if strays.any() else ""
        if found.axes and strays.any() and len(transforms) == 1:
            found.outside = str(
                [int(np.broadcast_to(a, strays.shape)[strays][0]) for a in found.axes]
            )
    if mask is not None:
        found.positions = np.where(mask, found.positions, np.int32(NOWHERE))
        found.index += " masked"
    return found


def _take(found: Reached) -> Any:
    buffer = found.view.buffer
    taken = found.selection.take(buffer.memory)
    return taken.view(found.dtype) if found.dtype else values.loaded(taken, buffer.dtype)


def _record(tape: Tape, site: Site, found: Reached, kind: str) -> Event:
    buffer, at = found.view.buffer, found.selection
    event = tape.add(site, buffer, kind, at, found.index)
    if found.stray:
        message = f"`{event.ref}{event.index}` is out of range: {found.stray}. Check the index."
        tape.flag(event, "out_of_range", message)
    if buffer.unset is not None:
        if (kind != "write" or event.swaps) and at.take(buffer.unset).any():
            message = (
                f"`{event.ref}` is {'read' if kind == 'read' else 'updated'} where nothing has "
                "written it yet. On a device that memory can hold anything, so write it first."
            )
            tape.flag(event, "uninitialized", message)
        if kind != "read":
            at.put(buffer.unset, False)
    return event


def _check_repeats(tape: Tape, event: Event) -> None:
    elements, counts = np.unique(event.elements, return_counts=True)
    if (counts > 1).any():
        at = int(np.argmax(counts > 1))
        where = np.unravel_index(elements[at], tape.lanes[event.ref].shape)
        message = (
            f"`{event.ref}[{', '.join(map(str, where))}]` is set {counts[at]:,} times at once. "
            "Only one value stays: the last one here, and any of them on a GPU. "
            "To add them all, use `jax.ref.addupdate`."
        )
        tape.flag(event, "duplicate", message)


def _get(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    return [read(machine.tape, site, operands[0], site.eqn.params["tree"].unflatten(operands[1:]))]


def _swap(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    view, value, *indices = operands
    return [write(machine.tape, site, view, site.eqn.params["tree"].unflatten(indices), value)]


def _addupdate(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    view, value, *indices = operands
    transforms = site.eqn.params["tree"].unflatten(indices)
    write(machine.tape, site, view, transforms, value, combine=np.add)
    return []


def _new_ref(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    aval = site.eqn.outvars[0].aval
    if values.is_semaphore(aval):
        return [None]
    name = "" if site.lanes else created_name(site.eqn) or "ref"
    # Forward mode makes each Ref twice, from one call.
    first = machine.tape.makers.setdefault(id(site.eqn.source_info.traceback), site.eqn)
    name = "tangent " * (first is not site.eqn and not site.backward) + name
    return [machine.tape.create(site, 0, name, "local", aval, *operands)]


def _run_state(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    body, given = site.eqn.params["jaxpr"], iter(operands)
    initial = [next(given) if has else None for has in site.eqn.params["is_initialized"]]
    views: list[Any] = list(initial)
    for at, ((name, aval), value) in enumerate(zip(arguments(site, body), initial, strict=True)):
        if not isinstance(value, View):
            views[at] = machine.tape.create(site, at, name, "state", aval, value)
    machine.run(site, body, views)
    pairs = zip(initial, views, strict=True)
    return [old if old is view else contents(view) for old, view in pairs]


def arguments(site: Site, body: Any) -> list[tuple[str, Any]]:
    """Return the name and type of each of a body's Refs."""
    if 0 not in site.plans:
        names = argument_names(site.eqn, body)
        site.plans[0] = [(name, v.aval) for name, v in zip(names, body.invars, strict=True)]
    return list(site.plans[0])


RULES: dict[str, Rule] = {
    "get": _get,
    "swap": _swap,
    "addupdate": _addupdate,
    "new_ref": _new_ref,
    "empty_ref": _new_ref,
    "run_state": _run_state,
    "freeze": lambda machine, site, operands: [contents(operands[0])],
    "free_ref": lambda machine, site, operands: [],
    "accum_grad_in_ref": lambda machine, site, operands: operands,
}
