"""This module builds the `hlo` stage, where a fusion, loop or branch opens into its body."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from kernelext.backends.jax.xla.hlo import Instruction, Module
from kernelext.backends.jax.xla.placement import spelled
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.backends.jax.xla.schedule import CONTROL_FLOW
from kernelext.model import Edge, Node, Stage


def read(module: Module, program: AbstractProgram, specs: Sequence[Any] = ()) -> Stage:
    """Return the stage. In a sharded program, `specs` say how the outputs are sharded."""
    nodes: list[Node] = []
    terminals: list[Node] = []
    ids = itertools.count()
    labels = program.parameters

    def terminal(
        op: str, name: str, of: Instruction, group: tuple[str, ...], *inputs: Edge
    ) -> Edge:
        terminals.append(Node(next(ids), op, name, inputs, of.values, group, text_line=of.line))
        return Edge(terminals[-1].id, 0)

    def computation(name: str, group: tuple[str, ...], arguments: list[Edge] | None) -> Edge:
        instructions = module.computations[name].instructions
        env: dict[str, Edge] = {}
        for i in instructions.values():
            operands = [env[operand] for operand in i.operands if operand in env]
            if i.opcode == "parameter" and arguments is not None:
                env[i.name] = arguments[int(i.arguments)]
            elif i.opcode == "parameter":
                env[i.name] = terminal("input", labels.get(i.scope, i.name), i, group)
            elif i.opcode == "constant":
                shown = "constant" if i.values[0].shape else i.arguments
                env[i.name] = terminal("constant", shown, i, group)
            elif arguments is None and i.is_root and i.opcode == "tuple":  # it gathers the results
                env[i.name] = Edge(-1, 0)
            else:
                env[i.name] = operation(i, operands, group)
        root = next(i for i in instructions.values() if i.is_root)
        if arguments is None:
            parts = root.operands if root.opcode == "tuple" else [root.name]
            names = program.outputs if len(parts) == len(program.outputs) else parts
            for part, label in zip(parts, names, strict=True):
                terminal("output", label, instructions[part], (), env[part])
        return env[root.name]

    def operation(i: Instruction, operands: list[Edge], group: tuple[str, ...]) -> Edge:
        opens = i.name if i.opcode == "fusion" or i.opcode in CONTROL_FLOW else None
        if i.opcode == "conditional":
            branches = zip(i.callees, operands[1:], strict=True)
            operands[1:] = [computation(c, (*group, i.name, c), [o]) for c, o in branches]
        elif opens:
            inner, several = (*group, i.name), len(i.callees) > 1
            operands = [computation(c, inner + (c,) * several, operands) for c in i.callees]
        details = (("attributes", i.attributes[:300]),) if i.attributes else ()
        inputs = tuple(dict.fromkeys(operands))
        node = Node(
            next(ids), i.opcode, i.name, inputs, i.values, group, i.origins, i.line, details, opens
        )
        nodes.append(node)
        return Edge(node.id, 0)

    computation(module.entry, (), None)
    _add_shardings(terminals, program, specs)
    text = "\n".join(module.lines)
    return Stage("hlo", "hlo", text, module.links(), tuple(nodes), tuple(terminals))


def _add_shardings(nodes: list[Node], program: AbstractProgram, specs: Sequence[Any]) -> None:
    """Add the shardings of inputs and outputs. Partitioned HLO keeps none for what lies between."""
    if not program.placement:
        return
    given = zip(program.inputs, program.placement.inputs, strict=True)
    known = {("input", label): sharding.spec for label, sharding in given if sharding}
    known |= {("output", label): spec for label, spec in zip(program.outputs, specs, strict=False)}
    for at, node in enumerate(nodes):
        if (spec := known.get((node.op, node.name))) is not None:
            nodes[at] = dataclasses.replace(node, sharding=spelled(spec, len(node.shapes[0])))
