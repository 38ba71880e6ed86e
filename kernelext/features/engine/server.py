"""This module is what runs on an engine. It answers each message of `link.py`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import pickle
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ipyparallel.engine.datapub import publish_data
from IPython.core.getipython import get_ipython

from kernelext.features import run_on
from kernelext.features.devices import survey
from kernelext.features.engine import patches, pieces, settings, workplace
from kernelext.features.engine.changes import Returner, Step, Watch
from kernelext.features.engine.failures import failure_of
from kernelext.features.engine.packing import Packer, frameworks
from kernelext.features.engine.parcels import Unpacker
from kernelext.features.engine.pieces import Pieces
from kernelext.features.engine.results import Answer, Kept, Question
from kernelext.features.engine.sending import Contents, Task
from kernelext.features.flags import FEATURES
from kernelext.model import Finding, Trace
from kernelext.support import caches, progress
from kernelext.support.interrupts import deferred_interrupts, interrupted_safely
from kernelext.worker import helper

MOST_RESULTS = 128
MOST_JOBS = 4  # that are between two messages. More than one means that notebooks take turns.
_REPLACED = (
    "`{}` can't be changed in place from another machine, so it was replaced by the changed copy. "
    "A name for it that the cell doesn't reach still has the old one."
)


class Forgotten(Exception):
    """The engine no longer has what a message refers to. This ends a sentence about it."""


@dataclass
class _Job:
    """A Job holds a cell's pieces from its first message to its last, whatever the store drops."""

    pieces: Pieces = field(default_factory=dict)
    unsent: list[list[bytes]] = field(default_factory=list)


store = pieces.Store()
results: collections.OrderedDict[str, Kept] = collections.OrderedDict()
_jobs: dict[str, _Job] = {}


def serve(head: bytes, payload: bytes) -> tuple[bytes, bytes]:
    publish_data({"began": True})  # from here on, the notebook may interrupt
    try:
        what, name, about, contents, released, host = pickle.loads(head)
        for each in released:
            results.pop(each, None)
            _jobs.pop(each, None)
        answer, (contents, payload) = _serve(
            what, name, about, pieces.split(contents, payload), host
        )
        return pickle.dumps((answer, contents, None)), payload
    except Forgotten as problem:
        return pickle.dumps((None, [], str(problem))), b""
    except KeyboardInterrupt:
        return pickle.dumps((None, [], "was interrupted.")), b""
    finally:
        publish_data({"ended": True})


@interrupted_safely
def _serve(
    what: str, name: str, about: Any, arrived: Iterator[tuple[bytes, bytes]], host: str
) -> tuple[Any, Any]:
    if what == "offer":
        wanted, size = about
        store.make_room_for(size)
        job = _remembered(name, _Job(store.take(wanted)))
        return [each for each in wanted if each not in job.pieces], ([], b"")
    is_alone = what == "work" and not isinstance(about[0], Task)
    if not (is_alone or name in _jobs):
        raise Forgotten(
            "dropped this cell's arrays, as other notebooks kept it busy. Run it again."
        )
    job = _jobs.pop(name, _Job())
    for digest, piece in arrived:
        if pieces.digest(piece) != digest:
            raise Forgotten("got an array that changed while it was sent, as by another thread.")
        job.pieces[digest] = piece
        with deferred_interrupts():
            store.add(digest, piece)
    if what == "put":
        _remembered(name, job)
        return None, ([], b"")
    answer = _work(job, about[0], about[1], host) if what == "work" else None
    load = pieces.joined(job.unsent.pop(0), job.pieces)
    remaining = sum(len(job.pieces[each]) for batch in job.unsent for each in batch)
    if remaining:
        _remembered(name, job)
    return (answer, remaining) if answer else remaining, load


def _remembered(name: str, job: _Job) -> _Job:
    _jobs[name] = job
    while len(_jobs) > MOST_JOBS:
        del _jobs[next(iter(_jobs))]
    return job


def _work(job: _Job, order: Any, spare: set[bytes], host: str) -> Answer:
    """Carry out an order. Afterwards, the job holds the pieces that the notebook lacks."""
    made: Pieces = {}
    with _reporting():
        try:
            answer = _carry_out(order, job.pieces, made, host)
        except (KeyboardInterrupt, Forgotten):
            raise
        except Exception as error:
            answer = Answer(failure=failure_of(error, lambda: Packer(made)))
    new = {name: bytes(made[name]) for name in answer.digests if name not in job.pieces}
    is_reusable = isinstance(order, Task) and order.feature == "run_on"
    with deferred_interrupts():
        for name, piece in new.items() if is_reusable else ():
            store.add(name, piece)
    job.pieces = {name: piece for name, piece in new.items() if name not in spare}
    job.unsent = pieces.batches(job.pieces, job.pieces)
    return answer


def _carry_out(order: Any, given: Pieces, made: Pieces, host: str) -> Answer:
    if isinstance(order, Question):
        return _answer(order, made)
    if isinstance(order, Task):
        findings = workplace.compare_releases(order, host)
        with workplace.furnished(order) as namespaces:
            return dataclasses.replace(
                _perform(order, namespaces, given, made, host), findings=findings
            )
    if order == "devices":
        return _kept(survey(), host, made)
    helper.stop()
    caches.clear_all()
    store.clear()
    return Answer()


def _perform(task: Task, namespaces: list[Any], given: Pieces, made: Pieces, host: str) -> Answer:
    arrival = Unpacker(task.parcel, given)
    arrival.namespaces = namespaces
    contents: Contents = arrival.values(f"on {host}")[-1]
    settings.write(contents.settings)
    watch = Watch(arrival, contents, host)
    used = {name: each for name, each in frameworks().items() if name in contents.settings}
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(workplace.as_the_shells(contents.program))
            stack.enter_context(patches.applied(contents.patches))
            for framework in used.values():
                stack.enter_context(framework.borrowed())
            if task.feature != "run_on":
                return _kept(FEATURES[task.feature](contents.program, **contents.flags), host, made)
            watch.begin()
            watch.value, receipt = run_on.run(contents.program, **contents.flags)
        progress.step("Finding what has changed")
        return _changes(watch, receipt, settings.changed(contents.settings), made)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a cell's SystemExit is its own affair, and not the engine's
        return Answer(failure=failure_of(error, lambda: Returner(watch, made, [])))
    finally:
        if shell := get_ipython():
            shell.events.trigger("post_execute")  # which shows the cell's figures
        for name, named in contents.lasting.items():
            if named:
                frameworks()[name].keep_lasting(named)


def _changes(watch: Watch, receipt: Any, chosen: dict[str, Any], made: Pieces) -> Answer:
    packer = Returner(watch, made, watch.blocks)
    for label, step in watch.steps(packer):
        packer.add(label, step)
    packer.add("the cell's settings", Step(settings.write, chosen, ()))
    paths = (packer.path_to(each) for each in itertools.islice(watch.swapped.values(), 3))
    replaced = (Finding("approximate", None, _REPLACED.format(path)) for path in paths if path)
    findings = (*receipt.findings, *replaced)
    packer.add("the cell's value", watch.value)
    packer.add("the receipt", dataclasses.replace(receipt, host=watch.host, findings=findings))
    return Answer(packer.parcel(), writes=tuple(watch.writes(made)))


def _kept(result: Any, host: str, made: Pieces) -> Answer:
    kept, name = Kept(), uuid.uuid4().hex
    result = result if isinstance(result, Trace) else dataclasses.replace(result, host=host)
    parcel = kept.pack(result, {}, made)
    if not kept.objects:
        return Answer(parcel)
    results[name] = kept
    while len(results) > MOST_RESULTS:
        results.popitem(last=False)
    return Answer(parcel, result=name)


def _answer(question: Question, made: Pieces) -> Answer:
    if question.result not in results:
        raise Forgotten(f"keeps only its last {MOST_RESULTS} results. Run this one's cell again.")
    results.move_to_end(question.result)
    kept, value, failure = results[question.result], None, None
    try:
        start = kept.objects[question.number]
        value = functools.reduce(lambda found, get: get(found), question.path, start)
    except Exception as error:
        failure = failure_of(error, lambda: Packer(made))
    return Answer(kept.pack(value, question.has, made), failure)


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Send the notebook each step and warning as it happens. ipyparallel sends it the prints."""
    numbers = itertools.count()

    def tell(*event: Any) -> None:
        publish_data({str(next(numbers)): pickle.dumps(event)})

    def warn(message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        kinds = [f"{k.__module__}:{k.__qualname__}" for k in category.__mro__]
        tell("warning", str(message), [kind for kind in kinds if "<" not in kind], filename, line)

    # `catch_warnings` would also undo the filters that a library adds as it is imported.
    usual, warnings.showwarning = warnings.showwarning, warn  # type: ignore[assignment]
    try:
        with progress.watching(functools.partial(tell, "step")):
            yield
    finally:
        warnings.showwarning = usual
