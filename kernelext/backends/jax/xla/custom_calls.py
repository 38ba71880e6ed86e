"""This module finds the kernels that StableHLO already names: library calls and Pallas kernels."""

import base64
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from jax.interpreters import mlir

from kernelext.backends.jax import hooks
from kernelext.backends.jax.xla import stablehlo
from kernelext.backends.jax.xla.program import Tags
from kernelext.backends.jax.xla.schedule import FREE_CALL
from kernelext.model import Kernel, Launch


@dataclass(frozen=True)
class Call:
    name: str
    language: str
    text: str  # MLIR with locations
    scope: str
    bytes_read: int
    bytes_written: int
    launch: Launch | None

    def kernel(self, tags: Tags) -> Kernel:
        origins = tags.origins(self.scope)
        listing = stablehlo.read(self.text, tags)
        links = {1: origins} if self.language == "library" else listing.links
        inside = dict.fromkeys(origin for each in links.values() for origin in each)
        # A function is lowered once, however many places call it.
        runs: list[Any] = [tags.runs[origin.id] for origin in origins] or [1]
        calls = len(runs) if len(set(runs)) == 1 else 1
        return Kernel(
            self.name,
            self.language,
            listing.text,
            links,
            tuple(dict.fromkeys([*origins, *inside])),
            (self.name if self.language == "library" else "pallas_call",),
            backward=any(origin.id in tags.backward for origin in origins),
            bytes_read=self.bytes_read,
            bytes_written=self.bytes_written,
            launch=self.launch,
            calls=calls,
            runs=None if None in runs else sum(runs) // calls,
        )


def read(stablehlo_text: str) -> list[Call]:
    ops, calls, advance = [], [], hooks.WalkResult.ADVANCE

    def visit(op: Any) -> Any:  # MLIR would turn an error that is raised here into its own
        ops.append(op)
        return advance

    with mlir.make_ir_context():
        module = hooks.Module.parse(stablehlo.static(stablehlo_text))
        module.operation.walk(visit)
        for op in (op for op in ops if op.name == "stablehlo.custom_call"):
            target = op.attributes["call_target_name"].value
            if not FREE_CALL.match(target):
                name, language, text, launch = _payload(op, target)
                sizes = _bytes(op.operands), _bytes(op.results)
                calls.append(Call(name, language, text, str(op.location), *sizes, launch))
    return calls


def _payload(op: Any, target: str) -> tuple[str, str, str, Launch | None]:
    if target == "__gpu$xla.gpu.triton":
        config = op.attributes["mhlo.backend_config"]
        grid = tuple(config[f"grid_{axis}"].value for axis in "xyz")
        launch = Launch(grid, (32 * config["num_warps"].value,))
        text = _parse(config["ir"].value_bytes, hooks.register_triton)
        return config["name"].value, "triton", text, launch
    if target == "tpu_custom_call":
        body = json.loads(op.attributes["backend_config"].value)["custom_call_config"]["body"]
        text = _parse(base64.b64decode(body), hooks.register_tpu, "mosaic-serde")
        return op.attributes["kernel_name"].value, "mosaic", _without_our_scopes(text), None
    if target.startswith("mosaic_gpu"):
        module = op.attributes["mhlo.backend_config"]["module"].value_bytes
        return target, "mosaic", _parse(module, hooks.register_mosaic_gpu, "mosaic_gpu-serde"), None
    return target, "library", op.get_asm(use_local_scope=True).strip(), None


def _parse(bytecode: bytes, register_dialect: Any, serde: str | None = None) -> str:
    """Return MLIR bytecode as text. Mosaic's has a versioned form, which a `serde` pass undoes."""
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        register_dialect(context)
        module = hooks.Module.parse(bytecode)
        if serde:
            passes = hooks.PassManager.parse(f"builtin.module({serde}{{serialize=false}})")
            passes.run(module.operation)
        return str(module.operation.get_asm(enable_debug_info=True))


def _without_our_scopes(text: str) -> str:
    """Turn our tags back into locations. For a TPU, each name scope becomes two profiler marks."""
    lines: list[str] = []
    scopes: list[str | None] = []
    for line in text.split("\n"):
        ours = None
        if "tpu.trace_start" in line:
            ours = next(iter(re.findall(r'message = "(kx\d+x)"', line)), None)
            scopes.append(ours)
        elif "tpu.trace_stop" in line:
            ours = scopes.pop()
        elif tag := next(filter(None, reversed(scopes)), None):
            line = re.sub(r" loc\(#loc\d*\)$", f' loc("{tag}")', line)
        lines += [] if ours else [line]
    return "\n".join(lines)


def _bytes(values: Any) -> int:
    tensors = [value.type for value in values if isinstance(value.type, hooks.RankedTensorType)]

    def size(element: Any) -> int:
        is_complex = isinstance(element, hooks.ComplexType)
        return 2 * size(element.element_type) if is_complex else -(-element.width // 8)

    return sum(math.prod(tensor.shape) * size(tensor.element_type) for tensor in tensors)
