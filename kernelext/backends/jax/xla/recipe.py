"""This module turns the texts of a Lowering into a trace's stages and kernels."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelext.analysis import boundaries
from kernelext.analysis.collectives import findings, table
from kernelext.backends.jax import hooks
from kernelext.backends.jax.as_target import Questions
from kernelext.backends.jax.xla import (
    collectives,
    fusion,
    handovers,
    hlo,
    hlo_graph,
    kernels,
    passes,
    refusals,
    sparse,
    stablehlo,
)
from kernelext.backends.jax.xla.lowering import CODE_STAGES, Lowering, can_donate, lowering
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.model import Finding, Kernel, Stage, Stages
from kernelext.model.boundary import Boundary
from kernelext.model.collectives import Collective
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target, resolve

_TUNED = ("__triton", "__cublas", "__cudnn$conv", "__cudnn$fusion")  # kinds of kernel
_UNTUNED = "On the GPU, XLA times tile sizes and libraries for this kernel. This is its default."
_ONE_HOST = "This is for cards in one machine. Across machines, XLA may exchange data differently."


@dataclass(frozen=True)
class Reading:
    """A Reading is one tracing of a cell. A cell that asks about its device can have several."""

    program: AbstractProgram
    stage: Stage
    sized: Stage  # the same, with the present sizes of `--dynamic` axes
    derived: Mapping[str, Callable[[], Stage]]  # the stages that follow from it with no compiler
    findings: tuple[Finding, ...]
    questions: Questions | None

    def differing(self, target: Target) -> list[int | None]:
        return self.questions.differing(target) if self.questions else []


class XlaRecipe:
    """An XlaRecipe compiles when it is first asked, unless an Executable gives it a Lowering."""

    def __init__(
        self,
        program: AbstractProgram,
        target: Target,
        given: Lowering | None = None,
        readings: Sequence[Reading] = (),
    ) -> None:
        """Of the `readings`, one whose questions this target answers alike replaces `program`."""
        fitting = (each for each in readings if not each.differing(target))
        self.reading = next(fitting, readings[0] if readings else None)
        self.program = program = self.reading.program if self.reading else program
        self.target, self._given, self._readings = target, given, readings
        if self.reading:
            self.first_stage = self.reading.stage
        sharded = ["collectives"] * bool(program.placement)
        # The Capture has these stages, unless they differ from target to target.
        self._derived = self.reading.derived if self.reading and readings[1:] else {}
        code = CODE_STAGES.get(target.kind, ())
        self.stage_names = (*self._derived, "stablehlo", "hlo", *sharded, *code)
        self.findings = [] if target.attached else hooks.CALLBACK_CLIENT.findings()
        self.findings += self.reading.findings if self.reading else ()
        self.findings += dict.fromkeys(refusals.foreseen(program, target))
        if program.donated and not (target.attached or can_donate(target)):
            message = f"JAX can't donate on {target.name} without its plugin."
            self._add(Finding("jit_argument", None, message))
        if self.reading and self.reading.questions and (lines := self.reading.differing(target)):
            message = (
                f"The cell asks about its device here, and was told of "
                f"{self.reading.questions.target.name}. Trace it with -t {target.name} to see the "
                "path that it takes there."
            )
            self._add(Finding("approximate", lines[0], message))
        self._collectives: list[Collective] = []

    def stage(self, name: str) -> Stage:
        with self._noting_refusals():
            return self._stage(name)

    def kernels(self) -> tuple[Kernel, ...]:
        with self._noting_refusals():
            return self._kernels()

    def _stage(self, name: str) -> Stage:
        if name in self._derived:
            return self._derived[name]()
        if name == "stablehlo":
            shown = self.lowering
            if symbolic := self.program.symbolic:
                shown = Lowering(dataclasses.replace(self.program, jaxpr=symbolic), self.target)
            return stablehlo.read(shown.stablehlo, self.program.tags)
        if name == "hlo":
            return hlo_graph.read(self.module, self.program, self.lowering.compiled.outputs)
        if name == "collectives" and (placement := self.program.placement):
            terminals, mesh = self.stage("hlo").terminals, placement.mesh
            axes = ", ".join(f"{axis!r}: {size}" for axis, size in mesh.shape_tuple)
            pieces = {
                title: [
                    (node.name, node.sharding or "", node.outputs[0])
                    for node in terminals
                    if node.op == op and node.outputs
                ]
                for op, title in (("input", "Inputs"), ("output", "Outputs, as compiled"))
            }
            return table(self._collectives, f"{mesh.size} devices ({axes})", pieces, self.target)
        return self.lowering.compiled.dumps.whole(name, self.kernels())

    def _kernels(self) -> tuple[Kernel, ...]:
        tags = self.program.tags
        named = [] if self.target.kind in ("cpu", "metal") else self.lowering.custom_calls
        known = [call.kernel(tags) for call in named]
        try:
            with self._noting_refusals():
                module = self.module
        except Unavailable as reason:
            if not known:
                raise
            message = f"Only library calls and Pallas kernels are listed. {reason}"
            self._add(Finding("incomplete", None, message))
            return tuple(known)
        # In HLO a Pallas kernel is an opaque call.
        pallas = {k.origins[0]: k for k in known if k.language != "library" and k.origins}
        compiled = kernels.read(module, tags, self.lowering.compiled.dumps)
        return tuple(
            dataclasses.replace(pallas[k.origins[0]], calls=1, runs=k.runs)
            if k.origins and k.origins[0] in pallas and "custom-call(" in k.text
            else self._with_notes(k)
            for k in compiled
        )

    def _with_notes(self, kernel: Kernel) -> Kernel:
        """Note on a kernel what the absent device would decide about it."""
        if self.target.attached:
            return kernel
        notes = [_UNTUNED] * any(word in kernel.text for word in _TUNED)
        notes += [_ONE_HOST] * any(map(collectives.OPCODE.fullmatch, kernel.ops))
        return dataclasses.replace(kernel, notes=tuple(notes))

    def kernel_graph(self) -> Stage:
        return self.stage("hlo")

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> tuple[Boundary, ...]:
        quotes = fusion.quotes(self.lowering.compiled.fusions, self.module, self.program.tags)
        return boundaries.gather(handovers.of(self.module, kernels, graph, quotes), kernels, graph)

    def passes(self) -> Stages:
        return passes.stages(self.lowering.run_xla(with_passes=True).history, self.program)

    def on(self, target: str) -> "XlaRecipe":
        return XlaRecipe(self.program, resolve(target, "jax"), readings=self._readings)

    @cached_property
    def lowering(self) -> Lowering:
        lowered = self._given or lowering(self.program, self.target)
        if equations := sparse.equations(self.program):
            found = sparse.products(equations, lowered, self.program, self.target)
            self.findings += dict.fromkeys(found)
        return lowered

    @cached_property
    def module(self) -> hlo.Module:
        text = self.lowering.compiled.hlo
        for caveat in self.lowering.compiled.caveats:  # each is about sorting
            sorts = (o for o in self.program.tags.paths.values() if o.op in ("sort", "top_k"))
            self._add(Finding.about("approximate", sorts, caveat))
        module = hlo.parse(text, self.program.tags, self.program.ends)
        if placement := self.program.placement:
            inputs = collectives.inputs_of(self.program)
            self._collectives = collectives.read(module, placement.mesh.size, inputs)
            self.findings += [*findings(self._collectives), *hooks.OUTPUT_SHARDINGS.findings()]
        return module

    @contextlib.contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            for finding in refusals.in_error(str(error), self.program, self.target):
                self._add(finding)
            raise

    def _add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)
