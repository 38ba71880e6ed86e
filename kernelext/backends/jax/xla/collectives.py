"""This module finds the collectives of a partitioned HLO module, in the order that they start."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module
from kernelext.backends.jax.xla.program import TAG, AbstractProgram
from kernelext.backends.jax.xla.schedule import trips
from kernelext.model import Origin
from kernelext.model.collectives import CARDS_PER_MACHINE, Collective

OPCODE = re.compile(
    r"((?:ragged-)?all-to-all|all-reduce|all-gather|reduce-scatter|collective-\w+)(-start)?"
)
_MESH = re.compile(r"mesh\[(.*?)\](.*?)\{(.*?)\}")
_RESHARDS = {"sharding_constraint", "reshard", "shard_map"}

Inputs = Mapping[str, tuple[str, tuple[Origin, ...]]]


def inputs_of(program: AbstractProgram) -> Inputs:
    """Return, by name in HLO, each input's label and the use that is likeliest to reshard it."""
    uses: dict[int, Any] = {}
    for eqn in sorted(program.jaxpr.eqns, key=lambda eqn: eqn.primitive.name not in _RESHARDS):
        for atom in eqn.invars:
            uses.setdefault(id(atom), eqn)
    tags, found = program.tags, {}
    for (name, label), var in zip(program.parameters.items(), program.jaxpr.invars, strict=True):
        origins = tags.occurrences[tags.of(uses[id(var)])] if id(var) in uses else ()
        found[name] = label, tuple(origins)
    return found


def read(module: Module, devices: int, inputs: Inputs) -> list[Collective]:
    def within(name: str, runs: int | None, outer: tuple[Origin, ...]) -> Iterator[Collective]:
        computation = module.computations[name]
        for i in computation.instructions.values():
            if opcode := OPCODE.fullmatch(i.opcode):
                users = _users(i, computation)
                # A start's result also holds its operands, and scratch space.
                done = next((u for u in users if u.opcode == f"{opcode[1]}-done"), i)
                operands = [computation.instructions[operand] for operand in i.operands]
                # XLA combines collectives, and only what takes the result apart names each one.
                parts = [u for u in _users(done, computation) if u.opcode == "get-tuple-element"]
                causes = filter(None, (_cause(each.scope) for each in (*parts, i)))
                # One that reshards an input may be named after it, and not after an operation.
                label, used_at = inputs.get(i.scope, ("", ()))
                origins = _origins([i, *parts]) or used_at or _origins(users) or _origins(operands)
                nbytes = max(sum(operand.nbytes for operand in operands), done.nbytes)
                size, near = group(i.attributes, devices)
                cause = ", ".join(dict.fromkeys(causes)) or (label and f"input {label}")
                found = opcode[1], nbytes, size, cause, runs, i.name, done.values, origins or outer
                yield Collective(*found, per_machine=near)
                continue
            inner = runs
            if i.opcode == "while":
                count = trips(module, computation, i)
                inner = None if count is None or runs is None else runs * count
            if i.opcode not in ("async-update", "async-done"):
                for callee in i.callees:
                    yield from within(callee, inner, i.origins or outer)

    return list(within(module.entry, 1, ()))


def group(attributes: str, devices: int) -> tuple[int, int]:
    """Return the size of a collective's groups, and how many of a group are in one machine."""
    members = _members(attributes, devices)
    machines = collections.Counter(member // CARDS_PER_MACHINE for member in members)
    is_paired = "source_target_pairs=" in attributes  # each pair has only its own two adapters
    return len(members), 1 if is_paired and len(machines) > 1 else max(machines.values(), default=0)


def _members(attributes: str, devices: int) -> list[int]:
    """Return the devices of the first group. For a permutation, it is the longest chain."""
    if pairs := re.search(r"source_target_pairs=\{(.*?\})\}", attributes):
        groups: dict[str, set[str]] = {}
        for source, target in re.findall(r"(\d+),(\d+)", pairs[1]):
            joined = groups.get(source, {source}) | groups.get(target, {target})
            groups.update(dict.fromkeys(joined, joined))
        longest = max(groups.values(), key=len)
        return list(map(int, longest))
    spelled = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", spelled):
        return _numbers(listed[1])
    if iota := re.match(r"\[\d+,(\d+)\]<=(.*)", spelled):
        return _in_order(iota[2])[: int(iota[1])]
    if mesh := _MESH.match(spelled):  # some of a mesh's axes, or parts of them: 'a':(2)4
        sizes = {axis: int(size) for axis, size in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
        places = [0]
        for axis, before, part in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", mesh[3]):
            size, inner = int(part or sizes[axis]), [*sizes.values()][[*sizes].index(axis) :]
            step = math.prod(inner) // (int(before or 1) * size)
            places = [place + step * at for place in places for at in range(size)]
        order = _in_order(mesh[2].partition("device_ids=(")[2])
        return [order[place] for place in places] if order else places
    if spelled and not spelled.startswith("{}"):
        raise ValueError(f"XLA wrote replica groups in an unknown form: {spelled[:80]}")
    return list(range(devices))


def _in_order(spelled: str) -> list[int]:
    """Read an order of devices, which is a list or a transposed range such as [4,2]T(1,0)."""
    if iota := re.match(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", spelled):
        shape = _numbers(iota[1])
        whole = np.arange(math.prod(shape)).reshape(shape)
        return [*map(int, (whole.transpose(_numbers(iota[2])) if iota[2] else whole).flat)]
    return _numbers(spelled)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _users(of: Instruction, computation: Computation) -> list[Instruction]:
    every = computation.instructions.values()
    return [i for i in every if of.name in i.arguments and of.name in i.operands]


def _cause(scope: str) -> str:
    name = re.search(r"/(\w+)\)*$", scope)
    return name[1].removesuffix("_invariant") if name and not TAG.fullmatch(name[1]) else ""


def _origins(instructions: list[Instruction]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for i in instructions for origin in i.origins))
