"""This module makes a Kernel of each fusion and library call in an optimized HLO module."""

import functools
import itertools
import re
from collections.abc import Hashable, Iterator

from kernelext.backends.jax.xla import collectives, schedule, work
from kernelext.backends.jax.xla.costs import traffic
from kernelext.backends.jax.xla.dumps import Dumps
from kernelext.backends.jax.xla.hlo import Instruction, Module
from kernelext.backends.jax.xla.program import Tags
from kernelext.model import Kernel, Stages
from kernelext.model.work import Work
from kernelext.support.garbage import uncollected

_NAME = re.compile(r"(%[\w.\-]+)")
_LIBRARY_OPS = {"custom-call", "dot", "convolution", "fft", "sort"}
_LIBRARY_FUSION = re.compile(r'"kind":"__(ynn|xnn|onednn|cudnn|cublas)')


@uncollected()
def read(module: Module, tags: Tags, dumps: Dumps) -> list[Kernel]:
    return list(_read(module, tags, dumps))


def _read(module: Module, tags: Tags, dumps: Dumps) -> Iterator[Kernel]:
    links = module.links()
    first_alike: dict[Hashable, str] = {}
    costs: dict[str, tuple[int, int, int | None, Work]] = {}
    for step in schedule.steps(module, module.entry):
        instruction, _, runs = step
        fused = _fused(module, instruction)
        callees = [module.computations[name] for name in _callees(module, instruction)]
        body = [number for callee in callees for number in callee.lines]
        text = [*(module.lines[n - 1] for n in body), module.lines[instruction.line - 1].strip()]
        # XLA compiles identical fusions once.
        first = first_alike.setdefault(_anonymous(text), instruction.name)
        sorts = [each.name for each in fused if each.opcode == "sort"]
        symbol = next(filter(dumps.defines, (instruction.name, *sorts, first)), None)
        library = _LIBRARY_FUSION.search(instruction.attributes) or (
            instruction.opcode in _LIBRARY_OPS and not dumps.defines(instruction.name)
        )
        library = library or any(collectives.OPCODE.fullmatch(i.opcode) for i in fused)
        target = re.search(r'custom_call_target="(.*?)"', instruction.attributes)
        # Each layer repeats the same fusions. Only a fusion's body has its operands' shapes.
        like = f"like {first}" if instruction.opcode == "fusion" else instruction.name
        if like not in costs:
            costs[like] = _costs(module, step)
        read_bytes, written, flops, parts = costs[like]
        # The call line stands for the whole kernel only where there is no body to point into.
        linked = body if instruction.opcode == "fusion" else [*body, instruction.line]
        origins = instruction.origins
        if schedule.is_small_call(instruction):
            origins = tuple(dict.fromkeys(o for n in linked for o in links.get(n, ())))
        yield Kernel(
            instruction.name,
            "library" if library else "hlo",
            "\n".join(text),
            {at: links[n] for at, n in enumerate(linked, 1) if n in links},
            origins,
            (target[1],) if target else tuple(dict.fromkeys(i.opcode for i in fused)),
            backward=any(origin.id in tags.backward for origin in origins),
            bytes_read=read_bytes,
            bytes_written=written,
            flops=flops,
            work=parts,
            calls=max(dumps.launches[instruction.name], 1) if sorts else 1,  # a sort has passes
            runs=runs,
            stages=Stages(
                dumps.stage_names if symbol and not library else (),
                functools.partial(dumps.of_kernel, symbol or "", origins),
            ),
        )


def _costs(module: Module, step: schedule.Step) -> tuple[int, int, int | None, Work]:
    """Return the bytes that a launch reads and writes, its FLOPs, and its work."""
    where = module, step.computation, step.instruction
    (read, written), flops = traffic(*where), schedule.step_flops(module, step)
    return read, written, flops, work.of_instruction(*where, read + written, flops or 0)


def _anonymous(lines: list[str]) -> Hashable:
    """Return a kernel's text with numbers for names, so that identical fusions are equal."""
    text = "\n".join(line for line in lines[:-1] if line.startswith(" ")) or lines[-1]
    parts = _NAME.split(text)
    numbers = dict(zip(dict.fromkeys(parts[1::2]), itertools.count()))
    return "%".join(parts[::2]), *map(numbers.get, parts[1::2])


def _fused(module: Module, instruction: Instruction) -> list[Instruction]:
    if schedule.is_small_call(instruction):
        inside = schedule.steps(module, instruction.callees[0])
        return [each for step in inside for each in _fused(module, step.instruction)]
    if instruction.opcode not in ("fusion", "async-start"):
        return [instruction]
    inner = module.computations[instruction.callees[0]].instructions.values()
    return [i for i in inner if i.opcode not in schedule.FREE]


def _callees(module: Module, instruction: Instruction) -> list[str]:
    """Return the computations that an instruction needs, each after those that it needs itself."""
    names: list[str] = []
    for name in instruction.callees:
        for inner in module.computations[name].instructions.values():
            names += _callees(module, inner) if inner.callees else ()
        names.append(name)
    return list(dict.fromkeys(names))
