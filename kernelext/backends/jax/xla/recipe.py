"""This module turns the texts of a Lowering into a trace's stages and kernels."""

from functools import cached_property

from kernelext.analysis.collectives import findings, table
from kernelext.backends.jax import hooks
from kernelext.backends.jax.xla import collectives, hlo, hlo_graph, kernels, sparse, stablehlo
from kernelext.backends.jax.xla.lowering import CODE_STAGES, Lowering, lowering
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.model import Finding, Kernel, Stage
from kernelext.model.collectives import Collective
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target, resolve

_TUNED = ("__triton", "__cublas", "__cudnn")  # the kinds of kernel that XLA tunes
_UNTUNED = "On the device XLA times tile sizes and libraries. These are its defaults."
_ONE_HOST = "The cards are taken to be in one host. Across hosts, collectives can differ."


class XlaRecipe:
    """An XlaRecipe compiles when it is first asked, unless an Executable gives it a Lowering."""

    def __init__(
        self, program: AbstractProgram, target: Target, given: Lowering | None = None
    ) -> None:
        self._program, self.target, self._given = program, target, given
        sharded = ["collectives"] * bool(program.placement)
        self.stage_names = ("stablehlo", "hlo", *sharded, *CODE_STAGES.get(target.kind, ()))
        self.findings = [] if target.attached else hooks.CALLBACK_CLIENT.findings()
        self._collectives: list[Collective] = []

    def stage(self, name: str) -> Stage:
        if name == "stablehlo":
            return stablehlo.read(self._lowering.stablehlo, self._program.tags)
        if name == "hlo":
            return hlo_graph.read(self._module, self._program, self._lowering.compiled.outputs)
        if name == "collectives" and (placement := self._program.placement):
            terminals, mesh = self.stage("hlo").terminals, placement.mesh
            axes = ", ".join(f"{axis!r}: {size}" for axis, size in mesh.shape_tuple)
            return table(self._collectives, f"{mesh.size} devices ({axes})", terminals)
        return self._lowering.compiled.dumps.whole(name, self.kernels())

    def kernels(self) -> tuple[Kernel, ...]:
        tags = self._program.tags
        named = [] if self.target.kind in ("cpu", "metal") else self._lowering.custom_calls
        known = [call.kernel(tags) for call in named]
        try:
            module = self._module
        except Unavailable as reason:
            if not known:
                raise
            self._find(f"Only library calls and Pallas kernels are listed. {reason}")
            return tuple(known)
        # In HLO a Pallas kernel is an opaque call.
        pallas = {k.origins[0]: k for k in known if k.language != "library" and k.origins}
        compiled = kernels.read(module, tags, self._lowering.compiled.dumps)
        return tuple(
            pallas.get(k.origins[0], k) if k.origins and "custom-call(" in k.text else k
            for k in compiled
        )

    def kernel_graph(self) -> Stage:
        return self.stage("hlo")

    def on(self, target: str) -> "XlaRecipe":
        return XlaRecipe(self._program, resolve(target, "jax"))

    @cached_property
    def _lowering(self) -> Lowering:
        lowered = self._given or lowering(self._program, self.target)
        if equations := sparse.equations(self._program):
            found = sparse.products(equations, lowered, self._program, self.target)
            self.findings += dict.fromkeys(found)
        return lowered

    @cached_property
    def _module(self) -> hlo.Module:
        text = self._lowering.compiled.hlo
        if not self.target.attached and any(word in text for word in _TUNED):
            self._find(_UNTUNED)
        module = hlo.parse(text, self._program.tags)
        if placement := self._program.placement:
            inputs = collectives.inputs_of(self._program)
            self._collectives = collectives.read(module, placement.mesh.size, inputs)
            self.findings += [*findings(self._collectives), *hooks.OUTPUT_SHARDINGS.findings()]
            if self._collectives and not self.target.attached:
                self._find(_ONE_HOST)
        return module

    def _find(self, message: str) -> None:
        if (finding := Finding("approximate", None, message)) not in self.findings:
            self.findings.append(finding)
