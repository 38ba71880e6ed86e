"""This module asks one ipyparallel engine for work, and relays what it says until that is done."""

import contextlib
import inspect
import pickle
import pkgutil
import signal
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ipyparallel
from IPython.display import publish_display_data

from kernelext.features.engine import greeting, pieces
from kernelext.features.engine.pieces import Pieces
from kernelext.model.trace import NotSaved
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.support.wording import quantity

# A Reference is an expression. As such, a request needs no serializer, and binds no name there.
_SERVE = "__import__('importlib').import_module('kernelext.features.engine.server').serve"
_GREET = "(exec(source, globals()), describe())[1]"
_INSTALL = 'Run `pip install "kernelext[engine]=={}"` there.'
_A_VIEW = "a view of one ipyparallel engine, such as `gpu = ipp.Client()[0]`"
POLL_SECONDS, BUSY_SECONDS = 0.05, 1.0
# The controller is given up for lost after this long with no answer, before and during the work.
SILENCE_AT_FIRST, SILENCE_LATER = 10.0, 60.0


class EngineLost(NotSaved):
    """The engine can't give what was asked, which says nothing about the program."""


@dataclass
class _Known:
    """This is what a notebook remembers about one engine."""

    host: str | None = None
    released: list[str] = field(default_factory=list)  # what the engine may now forget
    abandoned: list["_Request"] = field(default_factory=list)


_known: "weakref.WeakKeyDictionary[Any, dict[int, _Known]]" = weakref.WeakKeyDictionary()


class Link:
    def __init__(self, view: Any) -> None:
        self.client, self.number = _engine_of(view)
        self.known = _known.setdefault(self.client, {}).setdefault(self.number, _Known())
        self.host = self.known.host or self._greet()

    @property
    def name(self) -> str:
        return f"engine {self.number}" + f" on {self.known.host}" * bool(self.known.host)

    def work(self, order: Any, wanted: Iterable[bytes] = (), have: Pieces | None = None) -> Any:
        """Have the engine carry out an order, and return its answer.

        It gets those of the `wanted` pieces that it lacks. Its answer's pieces are added to `have`.
        """
        job, have = uuid.uuid4().hex, {} if have is None else have
        wanted = list(wanted)
        try:
            size = sum(len(have[name]) for name in wanted)
            lacking = self._call("offer", job, (wanted, size), is_first=True)[0] if wanted else []
            *early, last = pieces.batches(lacking, have)
            total, sent = sum(len(have[name]) for name in lacking), 0
            for batch in (*early, last):
                if early:
                    figures = f"{quantity(sent, 'B')} of {quantity(total, 'B')}"
                    progress.step(f"Sending arrays to {self.host}: {figures}")
                    sent += sum(len(have[name]) for name in batch)
                if batch is not last:
                    self._call("put", job, None, pieces.joined(batch, have))
            spare = have.keys() - set(wanted)
            (answer, remaining), new = self._call(
                "work", job, (order, spare), pieces.joined(last, have), is_first=not wanted
            )
            have |= new
            while remaining:
                progress.step(f"Fetching arrays from {self.host}: {quantity(remaining, 'B')} to go")
                remaining, new = self._call("more", job, None)
                have |= new
        except BaseException:
            self.known.released.append(job)
            raise
        return answer

    def _call(
        self, what: str, job: str, about: Any, load: Any = ([], b""), is_first: bool = False
    ) -> tuple[Any, Pieces]:
        released = self.known.released
        forgotten = [released.pop() for _ in range(len(released))]
        head = pickle.dumps((what, job, about, load[0], forgotten, self.host))
        head, payload = self._ask(is_first, ipyparallel.Reference(_SERVE), head, load[1])
        answer, contents, problem = pickle.loads(head)
        if problem:
            raise EngineLost(f"The {self.name} {problem} Nothing was changed.")
        return answer, dict(pieces.split(contents, payload))

    def _ask(self, is_first: bool, function: Any, *arguments: Any) -> Any:
        if self.number not in self.client.ids:
            raise self.lost("is gone")
        try:
            # A view of our own leaves the user's as it is, with its history and its flags.
            result = self.client[self.number].apply_async(function, *arguments)
        except (OSError, RuntimeError) as error:
            raise self.lost(f"can't be reached. {first_line(error).rstrip('.')}") from None
        request = _Request(self, result, is_first)
        try:
            request.wait()
        except EngineLost:
            raise
        except BaseException:
            request.abandon()
            raise
        if (failure := result.exception()) is None:
            return result.result()
        kind = getattr(failure, "ename", type(failure).__name__)
        if kind == "EngineError":
            raise self.lost("died while it worked, perhaps for lack of memory")
        if kind in ("KeyboardInterrupt", "TaskAborted"):
            raise EngineLost(f"The {self.name} was interrupted. Nothing was changed.")
        why = getattr(failure, "evalue", failure)
        raise EngineLost(f"The {self.name} failed. {kind}: {why}. Nothing was changed.")

    def lost(self, how: str) -> EngineLost:
        return EngineLost(
            f"The {self.name} {how}. Nothing was changed. Start an engine, take a new view of it, "
            "and run the cell again."
        )

    def _greet(self) -> str:
        there = self._ask(True, eval, _GREET, {"source": inspect.getsource(greeting)})
        here, name = greeting.describe(), f"The engine on {there['host']}"
        install = _INSTALL.format(here["kernelext"])
        if there["python"] != here["python"]:
            raise Unavailable(
                f"{name} has Python {there['python']}, and this notebook has {here['python']}. "
                "Code travels as bytecode, so start the engine with the same minor version."
            )
        if missing := next((each for each in ("kernelext", "cloudpickle") if not there[each]), 0):
            raise Unavailable(f"{name} doesn't have {missing}. {install}")
        if there["kernelext"] != here["kernelext"]:
            raise Unavailable(
                f"{name} has kernelext {there['kernelext']}, and this notebook has "
                f"{here['kernelext']}. {install} Then restart the engine."
            )
        if there["checksum"] != here["checksum"]:
            raise Unavailable(
                f"{name} has another build of kernelext {here['kernelext']} than this notebook. "
                "Install the same one on both machines, and restart the engine."
            )
        self.known.host = host = str(there["host"])
        return host


class _Request:
    """A Request is one message that an engine has yet to answer."""

    def __init__(self, link: Link, result: Any, is_first: bool) -> None:
        self._link, self._result, self._is_first = link, result, is_first
        self._said = result.metadata  # ipyparallel's thread adds to it
        self._shown = {"stdout": "", "stderr": ""}
        self._events = self._outputs = 0
        self._probe: Future[Any] | None = None
        self._asked = time.monotonic()
        self._is_told = False

    @property
    def is_running(self) -> bool:
        marks = self._said["data"]
        return "began" in marks and "ended" not in marks and not self._result.done()

    def wait(self) -> None:
        while not self._result.wait(POLL_SECONDS):
            self._relay()
            progress.stop_if_cancelled()
            self._watch()
        if self._result.exception() is None:
            self._result.wait_for_output(2)
        self._relay()

    def abandon(self) -> None:
        """Stop this work, and any that outlived an earlier interrupt, but never someone else's."""
        link = self._link
        earlier = [each for each in link.known.abandoned if each.is_running]
        link.known.abandoned = [*earlier, self]

        def stop() -> None:
            # With a closed client, or no engine, there is nothing left to stop.
            with contextlib.suppress(OSError, IndexError, ipyparallel.error.NoEnginesRegistered):
                if earlier:
                    link.client.send_signal(signal.SIGINT.name, link.number, block=False)
                if "began" not in self._said["data"]:
                    link.client.abort(self._result, link.number, block=False)
                while not (self.is_running or self._result.wait(POLL_SECONDS)):
                    pass
                if self.is_running:
                    link.client.send_signal(signal.SIGINT.name, link.number, block=False)

        threading.Thread(target=stop, daemon=True).start()

    def _relay(self) -> None:
        for name, shown in self._shown.items():
            if (text := self._said[name]) != shown:
                self._shown[name] = text
                # After a carriage return, ipyparallel keeps only the line's new text.
                redrawn = "\r" + text[shown.rfind("\n") + 1 :]
                new = text[len(shown) :] if text.startswith(shown) else redrawn
                print(new, end="", file=getattr(sys, name), flush=True)
        for output in self._said["outputs"][self._outputs :]:
            self._outputs += 1
            publish_display_data(output["data"], output["metadata"])
        while event := self._said["data"].pop(str(self._events), None):
            self._events += 1
            kind, *about = pickle.loads(event)
            if kind == "step":
                progress.step(f"{self._link.host}: {about[0]}")
            else:
                _warn(*about)

    def _watch(self) -> None:
        """Ask the controller about the engine now and then, which also shows that it is there."""
        link, waited = self._link, time.monotonic() - self._asked
        is_queued = "began" not in self._said["data"]
        if link.number not in link.client.ids and not self._result.wait(1):
            raise link.lost("died while it worked, perhaps for lack of memory")
        if self._probe is None:
            if waited > BUSY_SECONDS:
                self._asked = time.monotonic()
                self._probe = _in_background(lambda: link.client.queue_status(link.number))
        elif self._probe.done():
            probe, self._probe = self._probe, None
            if isinstance(probe.exception(), OSError):
                raise link.lost("can't be reached, as its client was closed")
            ahead = (
                0 if probe.exception() else probe.result()["queue"] + probe.result()["tasks"] - 1
            )
            if is_queued and ahead > 0 and not self._is_told:
                self._is_told = True
                progress.step(f"Waiting for the {link.name}")
                print(f"The {link.name} is busy. Waiting for it to finish.", file=sys.stderr)
        elif waited > (SILENCE_AT_FIRST if self._is_first and is_queued else SILENCE_LATER):
            self.abandon()
            raise link.lost(f"can't be reached: its controller hasn't answered for {waited:.0f} s")


def _in_background(call: Callable[[], Any]) -> Future[Any]:
    """ipyparallel waits for its controller with no time limit, so a daemon thread must do it."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _warn(message: str, kinds: list[str], filename: str, line: int) -> None:
    """Repeat an engine's warning, as the nearest of its classes that is known here."""
    known = (name for name in kinds if name.partition(":")[0] in sys.modules)
    for name in known:
        with contextlib.suppress(AttributeError):
            category = pkgutil.resolve_name(name)
            break
    warnings.warn_explicit(message, category, filename, line)


def _engine_of(view: Any) -> tuple[Any, int]:
    chosen: Any
    if isinstance(view, ipyparallel.Client):
        client, chosen = view, "all"
    elif type(view) is ipyparallel.DirectView:
        client, chosen = view.client, view.targets
    else:
        raise UsageError(f"--on needs {_A_VIEW}, not this {type(view).__name__}.")
    numbers = client.ids if chosen in ("all", None) else [chosen] if type(chosen) is int else chosen
    if len(numbers) != 1:
        raise UsageError(f"--on needs {_A_VIEW}. This one has {len(numbers)} engines.")
    return client, numbers[0]
