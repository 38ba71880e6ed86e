"""This module has the rules for Pallas, whose kernel runs on blocks, once for each grid step.

Steps run in order, as under `interpret=True`. Pallas's private names are used here only.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelext.features.refs import accesses, values
from kernelext.features.refs.aliases import Alias
from kernelext.features.refs.indexing import split
from kernelext.features.refs.machine import Machine, Rule
from kernelext.features.refs.tape import Site, Stop, View
from kernelext.model.refs import Block, Turn
from kernelext.support import progress

_ATOMICS: dict[str, np.ufunc | None] = {
    "XCHG": None,
    "ADD": np.add,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}
# These do nothing here, because with one step at a time there is nothing to wait for.
_WAITS = {"dma_wait", "delay", "debug_barrier", "debug_barrier_p"}
_WAITS |= {"semaphore_signal", "semaphore_wait"}


def _pallas_call(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    params, tape = site.eqn.params, machine.tape
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    if kernel.constvars:
        raise Stop("a kernel that closes over Refs isn't followed. Pass it arrays.")
    given = iter(operands)
    grid = [size if isinstance(size, int) else int(next(given)) for size in mapping.grid]
    views = _operands(machine, site, list(given))
    first = mapping.num_index_operands
    end = first + len(mapping.block_mappings)
    outputs = views[first + mapping.num_inputs : end]
    aliases = {
        source: Alias(tape, site, views[source], outputs[output])
        for source, output in params["input_output_aliases"]
    }
    used = {id(atom) for eqn in kernel.eqns for atom in eqn.invars}
    outer = tape.turn, machine.program
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    for number in range(math.prod(grid)):  # itertools.product would list a huge axis first
        progress.stop_if_cancelled()
        step = tuple(number // stride % size for stride, size in zip(strides, grid, strict=True))
        tape.turn = Turn(outer[0].iteration, step)
        indices = [np.array(index, np.int32) for index in step] + views[:first]
        axes = enumerate(zip(step, grid, strict=True))
        machine.program = [axis for at, axis in axes if at not in mapping.vmapped_dims]
        blocks = [
            _block(machine, site, view, spec, machine.call(site, spec.index_map_jaxpr, indices))
            for view, spec in zip(views[first:end], mapping.block_mappings, strict=True)
        ]
        arguments = views[:first] + blocks + views[end:]
        tape.enter(grid, arguments)
        for source, alias in aliases.items():
            if id(kernel.invars[source]) in used:
                alias.before_step(arguments[source])
        machine.run(site, kernel, arguments)
        for alias in aliases.values():
            alias.after_step()
    tape.turn, machine.program = outer
    if any(view is None for view in outputs):
        raise Stop("a kernel that outputs a semaphore isn't followed.")
    for buffer in (view.buffer for view in outputs):
        if buffer.unset is not None and (unset := int(buffer.history.unpadded(buffer.unset).sum())):
            tape.unwritten(site, buffer, unset)
    return list(map(accesses.contents, outputs))


def _operands(machine: Machine, site: Site, given: list[Any]) -> list[Any]:
    """Return the whole array behind each of the Pallas kernel's Refs."""
    mapping = site.eqn.params["grid_mapping"]
    roles = ["scalars"] * mapping.num_index_operands + ["input"] * mapping.num_inputs
    initial = dict(enumerate(given))
    for source, output in site.eqn.params["input_output_aliases"]:
        initial[len(roles) + output] = given[source]
    roles += ["output"] * mapping.num_outputs
    specs = dict(enumerate(mapping.block_mappings, mapping.num_index_operands))
    views: list[Any] = []
    for at, (name, aval) in enumerate(accesses.arguments(site, site.eqn.params["jaxpr"])):
        if values.is_semaphore(aval):
            views.append(None)
            continue
        aval, padding = (specs[at].array_aval, _padding(specs[at])) if at in specs else (aval, ())
        role = roles[at] if at < len(roles) else "scratch"
        views.append(machine.tape.create(site, at, name, role, aval, initial.get(at), padding))
    return views


def _size(dimension: Any) -> int:
    kind = type(dimension).__name__
    if kind not in ("Blocked", "Element", "Squeezed"):
        raise Stop(f"a block with a `pl.{kind}` axis isn't followed.")
    return 1 if kind == "Squeezed" else int(dimension.block_size)


def _padding(spec: Any) -> tuple[tuple[int, int], ...]:
    """Return the padding that `pl.Element` asks for, rounded up to a whole number of blocks."""
    padding = []
    for dimension, size in zip(spec.block_shape, spec.array_aval.shape, strict=True):
        low, high = getattr(dimension, "padding", (0, 0))
        padding.append((low, high + -(low + size + high) % max(_size(dimension), 1)))
    return tuple(padding)


def _block(machine: Machine, site: Site, view: Any, spec: Any, indices: Sequence[Any]) -> Any:
    if view is None:
        return None
    name, positions = view.buffer.lane.name, view.positions
    parts: list[Any] = []
    block: Block = ()
    for dimension, index, room in zip(spec.block_shape, indices, positions.shape, strict=True):
        kind, size = type(dimension).__name__, _size(dimension)
        start = int(index) * (size if kind == "Blocked" else 1)
        moved = min(max(start + room * (start < 0), 0), room - size)
        if moved != start:
            machine.tape.stray_block(site, view, tuple(map(int, indices)))
        parts.append(moved if kind == "Squeezed" else slice(moved, moved + size))
        moved -= getattr(dimension, "padding", (0, 0))[0]
        block += ((moved, moved + size),)
    machine.tape.turn.blocks[name] = block
    return View(view.buffer, positions[(*parts, ...)])


def _run_scoped(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    body = site.eqn.params["jaxpr"]
    if any(site.eqn.params.get("ref_transforms", ())):
        raise Stop("scratch memory with a layout of its own isn't followed.")
    views = [
        None if values.is_semaphore(aval) else machine.tape.create(site, at, name, "scratch", aval)
        for at, (name, aval) in enumerate(accesses.arguments(site, body))
    ]
    return machine.run(site, body, operands + views)


def _load(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    view, transforms, mask, other = site.eqn.params["args_tree"].unflatten(operands)
    value = accesses.read(machine.tape, site, view, transforms, mask)
    if mask is not None and other is not None:
        value = np.where(mask, value, np.asarray(other, value.dtype))
    return [value]


def _store(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    view, transforms, value, mask = site.eqn.params["args_tree"].unflatten(operands)
    atomic = site.eqn.params.get("atomic_type")
    combine = _ATOMICS[atomic.name] if atomic else None
    old = accesses.write(machine.tape, site, view, transforms, value, mask, combine)
    return [old if old is None or mask is None else np.where(mask, old, value)]


def _compare_and_swap(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    view, expected, value = operands
    old = view.buffer.memory[view.positions]
    accesses.write(machine.tape, site, view, (), np.where(old == expected, value, old))
    return [np.asarray(old)]


def _copy(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    """Run a DMA, which takes effect as it starts."""
    source, target, *_, device = site.eqn.params["tree"].unflatten(operands)
    if device is not None:
        raise Stop("a copy to another device isn't followed.")
    value = accesses.read(machine.tape, site, *split(source))
    combine = np.add if site.eqn.params["add"] else None
    accesses.write(machine.tape, site, *split(target), value, combine=combine)
    return []


def _grid_axis(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    index, size = machine.program[site.eqn.params["axis"]]
    return [np.array(index if site.eqn.primitive.name == "program_id" else size, np.int32)]


RULES: dict[str, Rule] = {
    "pallas_call": _pallas_call,
    "program_id": _grid_axis,
    "num_programs": _grid_axis,
    "run_scoped": _run_scoped,
    "masked_load": _load,
    "masked_swap": _store,
    "atomic_rmw": _store,
    "atomic_cas": _compare_and_swap,
    "dma_start": _copy,
    **dict.fromkeys(_WAITS, lambda machine, site, operands: []),
}
