"""This module finds the collectives of a partitioned HLO module, in the order that they start."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kernelext.backends.jax.xla.hlo import Computation, Instruction, Module
from kernelext.backends.jax.xla.program import TAG, AbstractProgram
from kernelext.backends.jax.xla.schedule import trips
from kernelext.model import Origin
from kernelext.model.collectives import Collective

OPCODE = re.compile(
    r"((?:ragged-)?all-to-all|all-reduce|all-gather|reduce-scatter|collective-\w+)(-start)?"
)
_MESH = re.compile(r"mesh\[(.*?)\].*?\{(.*?)\}")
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
                size = group_size(i.attributes, devices)
                cause = ", ".join(dict.fromkeys(causes)) or (label and f"input {label}")
                yield Collective(
                    opcode[1], nbytes, size, cause, runs, i.name, done.values, origins or outer
                )
                continue
            inner = runs
            if i.opcode == "while":
                count = trips(module, computation, i)
                inner = None if count is None or runs is None else runs * count
            if i.opcode not in ("async-update", "async-done"):
                for callee in i.callees:
                    yield from within(callee, inner, i.origins or outer)

    return list(within(module.entry, 1, ()))


def group_size(attributes: str, devices: int) -> int:
    if pairs := re.search(r"source_target_pairs=\{(.*?\})\}", attributes):
        groups: dict[str, set[str]] = {}  # the devices that a chain of pairs joins
        for source, target in re.findall(r"(\d+),(\d+)", pairs[1]):
            joined = groups.get(source, {source}) | groups.get(target, {target})
            groups.update(dict.fromkeys(joined, joined))
        return max(map(len, groups.values()))
    spelled = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", spelled):
        return listed[1].count(",") + 1
    if iota := re.match(r"\[\d+,(\d+)\]<=", spelled):
        return int(iota[1])
    if mesh := _MESH.match(spelled):  # some of a mesh's axes, or parts of them: 'a':(2)4
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if spelled and not spelled.startswith("{}"):
        raise ValueError(f"XLA wrote replica groups in an unknown form: {spelled[:80]}")
    return devices


def _users(of: Instruction, computation: Computation) -> list[Instruction]:
    every = computation.instructions.values()
    return [i for i in every if of.name in i.arguments and of.name in i.operands]


def _cause(scope: str) -> str:
    name = re.search(r"/(\w+)\)*$", scope)
    return name[1].removesuffix("_invariant") if name and not TAG.fullmatch(name[1]) else ""


def _origins(instructions: list[Instruction]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for i in instructions for origin in i.origins))
