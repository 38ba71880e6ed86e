"""This module parses optimized HLO from its text, because XLA's Python objects have no metadata."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelext.backends.jax.xla.program import Tags
from kernelext.model import Origin, Value
from kernelext.support.garbage import uncollected

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
METADATA = re.compile(r', metadata=\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\}')
_OP_NAME = re.compile(r'op_name="((?:[^"\\]++|\\.)*+)"')
_SHAPE = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-$]+)")
_LONGEST_LINE = 4000
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
# XLA shares one constant between all its users, and names it after the first.
_PLUMBING = {"parameter", "constant"}
_TUPLES = {"tuple", "get-tuple-element"}


@dataclass
class Instruction:
    name: str
    opcode: str
    values: tuple[Value, ...]
    arguments: str
    attributes: str
    scope: str
    origins: tuple[Origin, ...]
    line: int
    is_root: bool
    is_tuple: bool = False

    def __post_init__(self) -> None:
        self.operands: list[str] = _NAME.findall(self.arguments)

    @property
    def callees(self) -> list[str]:
        if "%" not in self.attributes:
            return []
        attributes = self.attributes.partition("backend_config=")[0]
        return _NAME.findall(re.sub(r'control-predecessors=\{.*?\}|"[^"]*"', "", attributes))

    @property
    def nbytes(self) -> int:
        return _nbytes(self.values)


@dataclass
class Computation:
    first_line: int
    instructions: dict[str, Instruction] = field(default_factory=dict)

    @property
    def lines(self) -> range:
        return range(self.first_line, self.first_line + len(self.instructions) + 2)


@dataclass
class Module:
    lines: list[str] = field(default_factory=list)  # without metadata, which links replace
    computations: dict[str, Computation] = field(default_factory=dict)
    entry: str = ""

    def instructions(self) -> list[Instruction]:
        return [i for c in self.computations.values() for i in c.instructions.values()]

    def links(self) -> dict[int, tuple[Origin, ...]]:
        return {i.line: i.origins for i in self.instructions() if i.origins}


@uncollected()
def parse(text: str, tags: Tags, ends: Sequence[tuple[Origin, ...]] = ()) -> Module:
    """Read a module. `ends` has the origins of each of the program's outputs."""
    module, current = Module(), None

    @functools.cache
    def scope_and_origins(metadata: str) -> tuple[str, tuple[Origin, ...]]:
        scope = "".join(_OP_NAME.findall(metadata))
        return scope, tags.origins(scope)

    for whole in text.splitlines():
        pieces = METADATA.split(whole)
        line = "".join(pieces[::2])
        if line.startswith("HloModule"):
            module.lines.append(line.partition(",")[0])
        elif line.endswith("{") and (header := _HEADER.match(line)):
            module.lines += ["", line]
            current = module.computations[header[2]] = Computation(len(module.lines))
            module.entry = header[2] if header[1] else module.entry
        elif current and line.startswith("}"):
            module.lines.append(line)
            current = None
        elif current and (match := _INSTRUCTION.match(line)):
            # A Pallas kernel's bytecode is in the line.
            module.lines.append(line if len(line) < _LONGEST_LINE else f"{line[:_LONGEST_LINE]}...")
            root, name, shape, opcode, arguments, attributes = match.groups(default="")
            scope, origins = scope_and_origins(pieces[1] if pieces[1:] else "")
            values, number = values_of(shape), len(module.lines)
            current.instructions[name] = Instruction(
                name,
                opcode,
                values,
                arguments,
                attributes,
                scope,
                origins,
                number,
                bool(root),
                shape[0] == "(",
            )
    for started in (i for i in module.instructions() if i.opcode == "fusion-start"):
        # This fusion runs beside other work. Its type lists its operands too, so take its root's.
        body = module.computations[started.callees[0]].instructions.values()
        started.opcode, started.values = "fusion", next(i.values for i in body if i.is_root)
    fusions = [i for i in module.instructions() if i.opcode == "fusion"]
    for fusion in fusions:
        fused = module.computations[fusion.callees[0]].instructions.values()
        inside = [o for i in fused if i.opcode not in _PLUMBING for o in i.origins]
        fusion.origins = tuple(dict.fromkeys(inside)) or fusion.origins
    bodies = {fusion.callees[0] for fusion in fusions}
    callers: dict[str, tuple[Origin, ...]] = {}
    for name in reversed(module.computations):  # a caller is written below what it calls
        if name not in bodies:
            computation = module.computations[name]
            _inherit(module, computation, ends if name == module.entry else ())
            callers |= _pass_down(computation, callers.get(name, ()))
    return module


def _pass_down(
    computation: Computation, caller: tuple[Origin, ...]
) -> dict[str, tuple[Origin, ...]]:
    """Give the caller's origins to instructions that have none, and return those of each callee."""
    callees = {}
    for each in computation.instructions.values():
        if each.opcode not in _PLUMBING | _TUPLES:
            each.origins = each.origins or caller
            if each.opcode in ("while", "conditional", "call"):
                callees.update(dict.fromkeys(each.callees, each.origins))
    return callees


def _inherit(module: Module, computation: Computation, ends: Sequence[tuple[Origin, ...]]) -> None:
    """Give unscoped instructions (XLA's copies and convolutions) their first reader's origins."""
    root = next(each for each in computation.instructions.values() if each.is_root)
    results = root.operands if root.opcode == "tuple" else [root.name]
    # A program's Refs and tokens come out too, after and before its own outputs.
    padded = ends if len(ends) == len(results) else [*ends[-1:]] * len(results)
    readers = dict(zip(results, padded, strict=False))
    for instruction in reversed(computation.instructions.values()):
        origins = instruction.origins or readers.get(instruction.name, ())
        if instruction.opcode not in _PLUMBING | _TUPLES:
            instruction.origins = origins
        inside = _readers_inside(module, instruction) if instruction.opcode == "fusion" else {}
        for at, name in enumerate(instruction.operands) if origins else ():
            readers[name] = inside.get(at) or origins


def _readers_inside(module: Module, fusion: Instruction) -> dict[int, tuple[Origin, ...]]:
    """Return the origins that read each of a fusion's operands, by the operand's position."""
    fused = module.computations[fusion.callees[0]].instructions.values()
    readers: dict[str, tuple[Origin, ...]] = {}
    for instruction in reversed(fused):
        if origins := instruction.origins or readers.get(instruction.name, ()):
            readers |= dict.fromkeys(instruction.operands, origins)
    return {int(i.arguments): readers.get(i.name, ()) for i in fused if i.opcode == "parameter"}


@functools.lru_cache(maxsize=4096)
def _nbytes(values: tuple[Value, ...]) -> int:
    def bits(dtype: str) -> int:
        return int(width[0]) if (width := re.search(r"\d+", dtype)) else 8

    return sum(math.prod(map(int, shape)) * bits(dtype) // 8 for shape, dtype in values)


@functools.lru_cache(maxsize=4096)
def values_of(shape: str) -> tuple[Value, ...]:
    def dtype(name: str) -> str:
        if name == "pred":
            return "bool"
        match = re.fullmatch(r"([a-z]+)(\d+)(\w*)", name)
        if not match or match[1] not in _KINDS:
            return name
        return f"{_KINDS[match[1]]}{match[2]}" + (f"_{match[3]}" if match[3] else "")

    return tuple(
        Value(tuple(int(size) for size in sizes.split(",") if size), dtype(name))
        for name, sizes in _SHAPE.findall(shape)
    )
