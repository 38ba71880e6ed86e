"""This module stages a cell, runs its jaxpr on copies, and gathers the result."""

import jax

from kernelext.backends.jax import devices as jax_devices
from kernelext.backends.jax.capture import capture
from kernelext.backends.jax.looks import Looks
from kernelext.backends.jax.staging import refuse_abstract
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.features.refs import accesses, control, liveness, pallas
from kernelext.features.refs.machine import Machine
from kernelext.features.refs.tape import Stop, Tape
from kernelext.model import Finding
from kernelext.model.refs import Refs
from kernelext.model.source import CELL
from kernelext.support import progress

_RULES = accesses.RULES | control.RULES | pallas.RULES


def record_jax(program: Program, request: Request, as_text: bool) -> Refs:
    progress.step("Tracing")
    staged, traced = capture(program, request, looks=Looks())
    sources = Sources(program)
    cpu = jax_devices.attached()["cpu:0"].device
    machine = Machine(tape := Tape(sources), _RULES, cpu)
    # What follows the last use of a Ref can't show in the timeline, so it isn't run.
    uses = [at for at, eqn in enumerate(staged.jaxpr.eqns) if machine.uses_refs(eqn)]
    findings = [finding for finding in traced if finding.kind != "no_outputs"]
    if uses:
        refuse_abstract(staged.inputs, "%%refs needs values, and `{}` is a ShapeDtypeStruct.")
        progress.step("Running the cell on copies")
        labelled = [*(("ref", const) for const in staged.consts), *staged.inputs]
        try:
            with jax.default_device(cpu):
                arguments = [machine.adopt(value, label) for label, value in labelled]
                machine.run_cell(staged.jaxpr, uses[-1] + 1, arguments)
        except Stop as stop:
            line = next((p.line for p in reversed(stop.places) if p.source == CELL), None)
            findings.append(Finding("incomplete", line, f"The timeline ends here: {stop}"))
            for buffer in tape.buffers:
                buffer.outlives = True  # what was cut off might have read it
        jax.effects_barrier()
        liveness.flag_unread_writes(tape)
    findings = sorted([*findings, *tape.findings()], key=lambda finding: finding.line or 0)
    events, origins = tuple(tape.events), tuple(sources.origins)
    return Refs(tape.lanes, events, tuple(findings), sources.shown(), origins, as_text)
