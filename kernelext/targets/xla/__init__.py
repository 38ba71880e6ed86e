"""XLA's stages and kernels for a jaxpr."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax

from kernelext import progress
from kernelext.errors import Unavailable, first_line
from kernelext.model import Finding, Kernel, Stage
from kernelext.runtime.jax_devices import attached
from kernelext.targets.table import Target, resolve
from kernelext.targets.xla import hlo, hlo_graph, kernels, stablehlo
from kernelext.targets.xla.dumps import Dumps
from kernelext.targets.xla.program import AbstractProgram

T = TypeVar("T")

_CODE_STAGES = {"cpu": ("llvm", "asm"), "cuda": ("llvm", "ptx"), "metal": ()}


class XlaRecipe:
    def __init__(self, program: AbstractProgram, target: Target) -> None:
        self._program, self.target = program, target
        self.stage_names = ("stablehlo", "hlo", *_CODE_STAGES[target.kind])
        self.findings: list[Finding] = []

    def stage(self, name: str) -> Stage:
        if name == "stablehlo":
            return stablehlo.read(self._lowered.as_text(debug_info=True), self._program.tags)
        module, dumps = self._compiled
        if name == "hlo":
            return hlo_graph.read(module, self._program)
        return dumps.whole(name, self.kernels())

    def kernels(self) -> tuple[Kernel, ...]:
        module, dumps = self._compiled
        return kernels.read(module, self._program.tags, dumps)

    def kernel_graph(self) -> Stage:
        return self.stage("hlo")

    def on(self, target: str) -> "XlaRecipe":
        return XlaRecipe(self._program, resolve(target, "jax"))

    @cached_property
    def _device(self) -> tuple[str, Any]:
        kind = "mps" if self.target.kind == "metal" else self.target.kind
        _, platform, device = attached()[f"{kind}:0"]
        return platform, device

    @cached_property
    def _lowered(self) -> Any:
        return self._slowly("Lowering to StableHLO", lambda: self._program.lower(self._device[0]))

    @cached_property
    def _compiled(self) -> tuple[hlo.Module, Dumps]:
        if self.target.kind == "metal":
            raise Unavailable(
                "JAX's Apple plugins compile StableHLO without showing their kernels."
            )
        lowered = self._lowered

        def compile_and_dump() -> tuple[hlo.Module, Dumps]:
            with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
                options = {"xla_dump_to": folder}
                if jax.__version_info__ >= (0, 11):
                    options["xla_dump_emitter_re"] = "llvm|ptx"
                text = lowered.compile(compiler_options=options).as_text()
                dumps = Dumps(Path(folder), _CODE_STAGES[self.target.kind])
            return hlo.parse(text, self._program.tags), dumps

        return self._slowly("Compiling with XLA", compile_and_dump)

    def _slowly(self, step: str, work: Callable[[], T]) -> T:
        def as_traced() -> T:
            with self._program.as_traced(), jax.default_device(self._device[1]):
                return work()

        progress.step(step)
        try:
            return progress.interruptibly(as_traced)
        except Exception as error:
            raise Unavailable(f"{step} failed: {first_line(error)}") from error
