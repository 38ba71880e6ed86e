"""The kernels that StableHLO already names: calls into a library, and Pallas kernels."""

import base64
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir, passmanager

from kernelext.backends.jax.xla import stablehlo
from kernelext.backends.jax.xla.program import Tags
from kernelext.model import Kernel, Launch

# Annotations, which launch nothing.
_NO_KERNEL = re.compile(r"Sharding|SPMD|xla\.sdy|annotate_device|LayoutConstraint|AllocateBuffer")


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
        )


def read(stablehlo_text: str) -> list[Call]:
    calls = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value
            if not _NO_KERNEL.match(target):
                name, language, text, launch = _payload(op, target)
                sizes = _bytes(op.operands), _bytes(op.results)
                calls.append(Call(name, language, text, str(op.location), *sizes, launch))
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        ir.Module.parse(stablehlo_text).operation.walk(visit)
    return calls


def _payload(op: Any, target: str) -> tuple[str, str, str, Launch | None]:
    if target == "__gpu$xla.gpu.triton":
        from jax._src.lib.triton import dialect

        config = op.attributes["mhlo.backend_config"]
        grid = tuple(config[f"grid_{axis}"].value for axis in "xyz")
        launch = Launch(grid, (32 * config["num_warps"].value,))
        return config["name"].value, "triton", _parse(config["ir"].value_bytes, dialect), launch
    if target == "tpu_custom_call":
        from jax._src.lib import tpu

        body = json.loads(op.attributes["backend_config"].value)["custom_call_config"]["body"]
        text = _without_our_scopes(_parse(base64.b64decode(body), tpu, "mosaic-serde"))
        return op.attributes["kernel_name"].value, "mosaic", text, None
    if target.startswith("mosaic_gpu"):
        from jax._src.lib import mosaic_gpu_dialect

        module = op.attributes["mhlo.backend_config"]["module"].value_bytes
        return target, "mosaic", _parse(module, mosaic_gpu_dialect, "mosaic_gpu-serde"), None
    return target, "library", op.get_asm(use_local_scope=True).strip(), None


def _parse(bytecode: bytes, dialect: Any, serde: str | None = None) -> str:
    """Mosaic travels in a versioned form, which its `serde` pass turns back."""
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        dialect.register_dialect(context)
        module = ir.Module.parse(bytecode)
        if serde:
            passmanager.PassManager.parse(f"builtin.module({serde}{{serialize=false}})").run(
                module.operation
            )
        return str(module.operation.get_asm(enable_debug_info=True))


def _without_our_scopes(text: str) -> str:
    """For a TPU each name scope becomes a pair of profiler marks. Ours become locations instead."""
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
    tensors = [value.type for value in values if isinstance(value.type, ir.RankedTensorType)]

    def size(element: Any) -> int:
        return (
            2 * size(element.element_type)
            if isinstance(element, ir.ComplexType)
            else -(-element.width // 8)
        )

    return sum(math.prod(tensor.shape) * size(tensor.element_type) for tensor in tensors)
