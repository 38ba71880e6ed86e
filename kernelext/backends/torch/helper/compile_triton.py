"""This module compiles a Triton kernel through each of its stages, down to SASS or AMDGCN."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelext.backends.torch import hooks, refusals
from kernelext.backends.torch.on_target.target import compiling_for
from kernelext.backends.torch.triton import locations, source
from kernelext.backends.torch.triton.locations import Located
from kernelext.model import Resources
from kernelext.targets.table import Target


def compile_kernel(text: str, target: Target) -> tuple[dict[str, Located], Resources]:
    with compiling_for(target):
        tuner = source.autotuner(text)
        return _compile(tuner, tuner.configs[0])


def refusal(name: str, text: str, target: Target) -> str | None:
    """Say why the card can't launch a kernel, if so. An autotuner skips what doesn't fit."""
    tuner, message = source.autotuner(text), None
    for config in tuner.configs:
        try:
            needed = _compile(tuner, config)[1].shared_bytes
        except triton.CompilationError as error:
            cause = str(error.error_message or error.__cause__ or error).strip().rpartition("\n")[2]
            return f"Triton can't compile `{name}` for {target.name}: {cause}"
        if not (message := refusals.of_shared_memory(name, needed, target)):
            break
    return message


def _compile(tuner: Any, config: Any) -> tuple[dict[str, Located], Resources]:
    hooks.PTX.require()
    meta = tuner._create_compile_meta(config)
    program = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    gpu = GPUTarget(meta["device_type"], meta["cc"], tuner.device_props.warp_size)
    return _build(program, gpu, tuner._create_compile_options(config, meta))


def _build(program: Any, gpu: Any, options: dict[str, Any]) -> tuple[dict[str, Located], Resources]:
    # Triton's own cache is the user's, and has no bound. The notebook keeps the result.
    with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="0"):
            kernel = triton.compile(program, target=gpu, options=options)
        code = kernel.asm
        stages = {
            "ttir": locations.mlir(code["ttir"]),
            "ttgir": locations.mlir(code["ttgir"]),
            "llvm": locations.llvm(code["llir"]),
        }
        if gpu.backend == "hip":
            stages["amdgcn"] = locations.assembly(code["amdgcn"])
            registers = _number(r"\.vgpr_count:\s+(\d+)", code["amdgcn"])
            spills = _number(r"\.vgpr_spill_count:\s+(\d+)", code["amdgcn"])
        else:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(code["cubin"])
            stages["ptx"] = locations.assembly(code["ptx"])
            stages["sass"] = locations.sass(_tool("nvdisasm", "-c", "-gp", cubin), code["ptx"])
            usage = _tool("cuobjdump", "-res-usage", cubin)
            registers = _number(r"REG:(\d+)", usage)
            spills = _number(r"STACK:(\d+)", usage) // 4  # as Triton counts them after a launch
    return stages, Resources(registers, spills, kernel.metadata.shared)


def _tool(name: str, *arguments: Any) -> str:
    """Run one of the NVIDIA tools that Triton's wheel carries, so no CUDA toolkit is needed."""
    path = getattr(triton.knobs.nvidia, name).path
    return subprocess.run([path, *arguments], capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
