"""This module compiles a Triton kernel's candidates through each stage, down to SASS or AMDGCN."""

import dataclasses
import os
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton

from kernelext.backends.torch import refusals
from kernelext.backends.torch.on_target.target import compiling_for
from kernelext.backends.torch.triton import accesses, locations, products, source, ttgir
from kernelext.backends.torch.triton.candidates import Candidate, Compiled, Lister
from kernelext.backends.torch.triton.instructions import Instructions
from kernelext.model import Config, Launch
from kernelext.support.wording import clip
from kernelext.targets import occupancy
from kernelext.targets.table import Target

_UNREAD = "kernelext can't read the accesses of `{}` from the IR of Triton {}: {}"


class _Built(NamedTuple):
    config: Config  # without its accesses and products
    code: dict[str, Any]  # by Triton's names for its stages, with "sass" added


def list_values(lister: Lister, target: Target) -> list[dict[str, Any]]:
    with compiling_for(target):
        return [_plain(candidate.values) for candidate in _listed(lister)]


def compile_one(name: str, lister: Lister, index: int, target: Target) -> Compiled:
    with compiling_for(target):
        candidate = _listed(lister)[index]
        config, code = _build(name, candidate, target)
    if not code:
        return Compiled(config, {})
    file, last = candidate.filename, "amdgcn" if "amdgcn" in code else "ptx"
    stages = {
        "ttir": locations.mlir(code["ttir"], file),
        "ttgir": locations.mlir(code["ttgir"], file),
        "llvm": locations.llvm(code["llir"], file),
        last: locations.assembly(code[last], file),
    }
    if last == "ptx":
        stages["sass"] = locations.sass(code["sass"], code["ptx"], file)
    instructions = Instructions(code[last])
    config = dataclasses.replace(config, tensor_cores=bool(instructions.tensor))
    try:
        module = ttgir.Module(code["ttgir"], file)
        found = accesses.read(module, instructions, candidate.scalars, candidate.grid)
        dots = products.read(module, instructions, target)
    except Exception as error:  # Each Triton prints its IR anew, and the stages don't need it read.
        unread = _UNREAD.format(name, triton.__version__, repr(error))
        return Compiled(dataclasses.replace(config, unread=unread), stages)
    config = dataclasses.replace(config, accesses=tuple(a for a, _ in found), products=dots)
    return Compiled(config, stages, tuple(sectors for _, sectors in found))


def refusal(name: str, text: str, target: Target) -> str | None:
    """Say why the card can't launch a kernel of Inductor's, if so.

    Inductor skips a candidate that doesn't fit, but raises for one that doesn't compile.
    """
    problems = []
    for candidate in source.candidates(text, {}, False):
        config, code = _build(name, candidate, target)
        if config.fits or not code:
            return config.problem
        problems.append(config.problem)
    return problems[0]


def _listed(lister: Lister) -> list[Candidate]:
    return list(pkgutil.resolve_name(lister.function)(*lister.arguments))


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return values that the notebook can read and save without Triton."""
    kept = (bool, int, float, str, type(None))
    return {name: each if type(each) in kept else str(each) for name, each in values.items()}


def _build(name: str, candidate: Candidate, target: Target) -> _Built:
    program, gpu, options = candidate.job()
    values = _plain(candidate.values)
    # Triton's own cache is the user's, and has no bound. The notebook keeps the result.
    with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
        try:
            with mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="0"):
                kernel = triton.compile(program, target=gpu, options=options)
        # Its passes raise RuntimeError, and it checks its options with assertions.
        except (triton.TritonError, RuntimeError, AssertionError, ValueError) as error:
            problem = f"Triton can't compile `{name}` for {target.name}: {_cause(error)}"
            return _Built(Config(values, problem=problem), {})
        code, about = dict(kernel.asm), kernel.metadata
        block = occupancy.Block(about.num_warps, 0, about.shared)  # with any specialized warps
        if gpu.backend == "hip":
            registers = _number(r"\.vgpr_count:\s+(\d+)", code["amdgcn"])
            spills = _number(r"\.vgpr_spill_count:\s+(\d+)", code["amdgcn"])
            block = block._replace(  # `waves_per_eu` can make it reserve more than it uses
                registers=_number(r"NumVGPRsForWavesPerEU: (\d+)", code["amdgcn"]),
                scalar_registers=_number(r"NumSGPRsForWavesPerEU: (\d+)", code["amdgcn"]),
            )
        else:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(code["cubin"])
            code["sass"] = _tool("nvdisasm", "-c", "-gp", cubin)
            usage = _tool("cuobjdump", "-res-usage", cubin)
            registers = _number(r"REG:(\d+)", usage)
            spills = _number(r"STACK:(\d+)", usage) // 4  # as Triton counts them after a launch
            columns = getattr(about, "tmem_size", None) or 0
            block = block._replace(
                registers=registers, barriers=_barriers(code["sass"]), tensor_columns=columns
            )
    assert target.card
    limits = occupancy.limits(block, target.card)
    least = min(limits, key=limits.__getitem__, default=None)
    threads = block.warps * target.card.warp_size
    config = Config(
        values,
        registers,
        spills,
        block.shared_bytes,
        occupancy.share(limits[least], block, target.card) if least else None,
        least,
        refusals.of_block(name, block, least, target) if least and not limits[least] else None,
        limits,
        Launch(candidate.grid, (threads,), block.shared_bytes) if candidate.grid else None,
    )
    return _Built(config, code)


def _cause(error: BaseException) -> str:
    """Return what is wrong. An error in a function that the kernel calls is wrapped in another."""
    where = ""
    while isinstance(error, triton.CompilationError):
        if error.src and (line := getattr(error.node, "lineno", None)):
            where = f", at `{clip(error.src.splitlines()[line - 1].strip(), 70)}`."
        if not error.__cause__:
            break
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    if type(error).__name__ == "CompileTimeAssertionFailure":
        return f"a `tl.static_assert` fails. {getattr(error, 'error_message', '') or ''}".strip()
    fatal = (line for line in lines if re.match(r"ptxas.*(error|fatal)", line))
    said = next(fatal, lines[-1] if lines else type(error).__name__)
    return said.removesuffix(".") + where if where else said


def _barriers(sass: str) -> int:
    """Count a block's barriers. If a register names one, it has all sixteen."""
    named = re.findall(r"\bBAR\.\S+ (\w+)", sass)
    return max((int(each, 16) + 1 if each.startswith("0x") else 16 for each in named), default=0)


def _tool(name: str, *arguments: Any) -> str:
    """Run one of the NVIDIA tools that Triton's wheel carries, so no CUDA toolkit is needed."""
    path = getattr(triton.knobs.nvidia, name).path
    return subprocess.run([path, *arguments], capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
