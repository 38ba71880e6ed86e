"""This module is the notebook's side of `--on`: it sends a cell, and takes in the answer."""

import contextlib
import dataclasses
import importlib
import types
from typing import Any

from kernelext.cell.arrays import array_types
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import Snapshot
from kernelext.features.engine import code, failures
from kernelext.features.engine.changes import Returner
from kernelext.features.engine.link import Link
from kernelext.features.engine.memory import Block
from kernelext.features.engine.packing import Packer, frameworks
from kernelext.features.engine.parcels import Parcel, Unpacker
from kernelext.features.engine.pieces import Pieces
from kernelext.features.engine.results import Answer, Remote
from kernelext.features.engine.sending import Sender
from kernelext.model import Devices, Run, Trace
from kernelext.support import progress
from kernelext.support.errors import UsageError, first_line
from kernelext.support.interrupts import deferred_interrupts


class _Trip:
    """A Trip takes one cell to an engine. It raises what the cell raised there."""

    def __init__(self, view: Any, feature: str, program: Program, flags: dict[str, Any]) -> None:
        __tracebackhide__ = True
        self.link = Link(view)
        self.pieces: Pieces = {}
        progress.step(f"Packing the cell for {self.link.host}")
        self.sender = Sender(program, self.pieces)
        task = self.sender.task(feature, flags)
        if feature == "run_on":
            _offer_old_values(program, self.pieces)
        self.answer: Answer = self.link.work(task, task.parcel.digests, self.pieces)
        if self.answer.failure:
            raise failures.raised(self.answer.failure, self.unpacker, self.link.host)

    def unpacker(self, parcel: Parcel, has_old_blocks: bool = False) -> Unpacker:
        known = [*self.sender.namespaces, *self.sender.objects]
        return Unpacker(parcel, self.pieces, self.sender.blocks * has_old_blocks, known)


def inspect(view: Any, feature: str, program: Program, flags: dict[str, Any]) -> Any:
    """Return the result of one of the inspecting magics."""
    __tracebackhide__ = True
    trip = _Trip(view, feature, program, flags)
    assert trip.answer.parcel
    result = Remote(trip.link, trip.answer).read(trip.answer.parcel, trip.pieces)
    if isinstance(result, Trace):
        return result
    return dataclasses.replace(result, findings=(*trip.answer.findings, *result.findings))


def run(view: Any, program: Program, device: str | None, eager: bool) -> tuple[Any, Run]:
    """Run a cell on an engine. The notebook changes only once all that it needs has arrived."""
    __tracebackhide__ = True
    trip = _Trip(view, "run_on", program, {"device": device, "eager": eager})
    answer, blocks = trip.answer, trip.sender.blocks
    assert answer.parcel
    arrival = trip.unpacker(answer.parcel, has_old_blocks=True)
    *steps, value, receipt = arrival.values("in the notebook", Returner.advice)
    # A piece may be a view of the very memory that another is about to overwrite.
    writes = [(blocks[number], at, bytes(trip.pieces[name])) for number, at, name in answer.writes]
    snapshot = Snapshot(Reach.of(program))
    with deferred_interrupts():
        earlier = [(block, at, block.piece(at)) for block, at, _ in writes]
        try:
            _write(writes)
            for function, target, arguments in steps:
                function(target, *arguments)
            after = snapshot.reach.afterwards(program, [value]).objects.values()
            reached, old = [each.value for each in after], set(map(id, trip.sender.objects))
            for framework in frameworks().values():
                framework.settle(reached, old)
        except Exception as error:  # such as from a `__setstate__`, or a dtype that `mps` lacks
            _write(earlier)
            snapshot.restore()
            raise UsageError(
                f"The cell ran on {trip.link.host}, but its changes can't be made in the notebook. "
                f"{first_line(error).rstrip('.')}. Nothing was changed."
            ) from None
    _import_submodules(program)
    return value, dataclasses.replace(receipt, findings=(*answer.findings, *receipt.findings))


def _import_submodules(program: Program) -> None:
    """`import a.b` binds only `a`, which has come back. Its `b` must be loaded here too."""
    for name, taken in code.imports(program.for_running().__code__, None):
        bound = program.namespace.get(name.partition(".")[0])
        if not taken and isinstance(bound, types.ModuleType):
            with contextlib.suppress(ImportError):  # A later use of it then says so itself.
                importlib.import_module(name)


def _write(writes: list[tuple[Block, int, bytes]]) -> None:
    for block, at, piece in writes:
        block.write_piece(at, piece)
    for span in {span for block, _, _ in writes for span in block.spans}:
        span.was_written()


def devices(view: Any, as_text: bool) -> Devices:
    link = Link(view)
    answer, pieces = _ask(link, "devices")
    assert answer.parcel
    found: Devices = Remote(link, answer).read(answer.parcel, pieces)
    notes = tuple((name, failures.for_a_terminal(note)) for name, note in found.notes)
    return dataclasses.replace(found, notes=notes, as_text=as_text)


def clear_caches(view: Any) -> None:
    _ask(Link(view), "clear")


def _ask(link: Link, order: str) -> tuple[Answer, Pieces]:
    pieces: Pieces = {}
    answer = link.work(order, have=pieces)
    if answer.failure:
        raise failures.raised(answer.failure, lambda each: Unpacker(each, pieces), link.host)
    return answer, pieces


def _offer_old_values(program: Program, pieces: Pieces) -> None:
    """Add the arrays that the cell will replace, so that an equal result needn't be fetched."""
    kinds = tuple(kind for each in array_types().values() for kind in each)
    for name in program.names.stored.keys() - program.reads.keys():
        if issubclass(type(value := program.namespace.get(name)), kinds):
            with contextlib.suppress(UsageError):  # the cell doesn't need it
                (packer := Packer(pieces)).add(name, value)
                packer.parcel()
