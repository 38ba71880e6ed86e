"""This module has the explorer, the widget that shows a trace and computes stages on request."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import traitlets

from kernelext.model import Trace
from kernelext.model.source import CELL
from kernelext.support import progress
from kernelext.views.findings import without_repeats
from kernelext.views.messages import Reply, pack
from kernelext.views.op.answers import Pages
from kernelext.views.sparse import answers as sparse
from kernelext.views.trace import payload as payloads
from kernelext.views.trace.estimate import estimate_payload, outlook_payload
from kernelext.views.trace.modules import modules_payload
from kernelext.views.trace.opening import first_graph
from kernelext.views.trace.passes import pass_payload
from kernelext.views.widget import Answering

_compiling = threading.Lock()  # one request at a time, across all explorers


class Explorer(Answering):
    """An Explorer shows a trace. Each request from the browser is a list, in one of these forms.

    - `[target]` asks for a target's column, and compiles nothing.
    - `[target, *path]` asks for one of the parts that `_compute_in_turn` lists.
    - `["layout", label, *request]` passes a request of `%sparse`'s widget to a sparse input.
    - `["op", *request]` passes a request to an operator's page.
    - `["node", op, stage, *origins]` asks for the page of a node's operator.
    """

    bundle = "explorer"

    def __init__(self, trace: Trace, mark: str = "", pending: Sequence[Trace] = ()) -> None:
        """`pending` are the shown targets that the running cell is still lowering."""
        self._trace = trace
        self._pages = Pages()
        super().__init__(payloads.trace_payload(trace, pending), mark)

    def update(self, pending: Sequence[Trace]) -> None:
        """Send the targets that have arrived. A view that opens later gets them too."""
        self.payload = pack(payloads.trace_payload(self._trace, pending))

    def check(self, selection: dict[str, Any]) -> None:
        known = {
            "origins": range(len(self._trace.origins)),
            "lines": dict(self._trace.sources[CELL].lines),
        }
        key = next((key for key in known if key in selection), None)
        if key is None or not isinstance(selection[key], list):
            expected = "a list of 'lines' or of 'origins'"
            raise traitlets.TraitError(f"The selection has {expected}, not {selection!r}.")
        for each in selection[key]:
            if type(each) is not int or each not in known[key]:
                raise traitlets.TraitError(f"The cell has no {key[:-1]} {each!r}.")

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        if want[0] == "layout":
            return sparse.answer(self._trace.layouts[want[1]], want[2:])
        if want[0] == "op":
            return self._pages.answer(want[1:])
        if want[0] == "node":
            return self._pages.of_node(self._trace, want[1], want[2], want[3:])
        trace = self._trace.on(want[0])
        try:
            return _compute_in_turn(trace, want[1:])
        finally:
            reply.findings = without_repeats(trace.findings)


@contextlib.contextmanager
def holding_requests() -> Iterator[None]:
    """Have the browser's requests wait, because the running cell is compiling the same trace."""
    with contextlib.ExitStack() as stack:
        if _compiling.acquire(blocking=False):
            stack.callback(_compiling.release)
        yield


def _compute_in_turn(trace: Trace, path: Sequence[Any]) -> object:
    """Return a part of a trace, first waiting for any other request that is compiling."""
    if not path:
        return payloads.target_payload(trace)
    if _compiling.locked():
        progress.step("Waiting for another stage to finish")
    while not _compiling.acquire(timeout=0.05):
        progress.stop_if_cancelled()
    try:
        progress.step(f"Computing {path[-1]} for {trace.target}")
        match path:
            case ["stages", name]:
                return payloads.stage_payload(trace.stages[name], first=first_graph(trace))
            case ["kernels", index, "config"]:
                return payloads.config_payload(trace.kernels[index])
            case ["kernels", index, "configs"]:
                return payloads.configs_payload(trace.kernels[index])
            case ["kernels", index, "configs", at, name]:
                return payloads.stage_payload(trace.kernels[index].configs[at].stages[name])
            case ["kernels", index, "cells"]:
                return trace.kernels[index].cells()
            case ["kernels", index, name]:
                return payloads.stage_payload(trace.kernels[index].stages[name])
            case ["kernels"]:
                return payloads.kernels_payload(trace.kernels)
            case ["costs"]:
                return payloads.costs_payload(trace.costs)
            case ["modules"]:
                return modules_payload(trace.modules)
            case ["estimate"]:
                return estimate_payload(trace)
            case ["outlook"]:
                return outlook_payload(trace)
            case ["passes"]:
                return list(trace.passes)
            case ["passes", name]:
                return pass_payload(trace.passes, name)
            case ["kernel graph"]:
                return payloads.kernel_graph_payload(trace)
        raise ValueError(f"expected the path of a stage or the kernels, got {path!r}")
    finally:
        _compiling.release()
