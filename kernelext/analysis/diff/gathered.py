"""This module collects one trace's kernels and figures for a comparison."""

from collections.abc import Callable
from typing import TypeVar

from kernelext.model import Finding, Kernel, Stage, Trace
from kernelext.model.costs import Costs
from kernelext.model.diff import Side
from kernelext.support.errors import Unavailable

T = TypeVar("T")
_BACKWARD = "aten_backward"


class Gathered:
    """A Gathered gets what a trace has or can compute, with a finding for whatever it can't."""

    def __init__(self, trace: Trace, label: str, generate: bool) -> None:
        self._trace, self._label, self._generate = trace, label, generate
        self.findings: list[Finding] = []

    def backward(self) -> list[Stage] | None:
        """Return the backward pass as extra stages, since PyTorch's first stage leaves it out."""
        stages = self._trace.stages
        if _BACKWARD not in stages:
            return []
        ready = _BACKWARD in stages.computed or self._trace.has_kernels
        return self._get("the backward pass", ready, lambda: [stages[_BACKWARD]])

    def kernels(self) -> tuple[Kernel, ...] | None:
        return self._get("kernels", self._trace.has_kernels, lambda: self._trace.kernels)

    def costs(self) -> Costs | None:
        trace = self._trace
        # PyTorch's costs are counted on the ATen graphs, which come with the kernels.
        ready = trace.framework != "torch" or "aten" in trace.stages.computed or trace.has_kernels
        costs = self._get("FLOPs and bytes", ready or "costs" in vars(trace), lambda: trace.costs)
        if costs and costs.uncounted:
            message = f"The FLOPs of `{self._label}` leave out {', '.join(costs.uncounted)}."
            self.findings.append(Finding("approximate", None, message))
        return costs

    def side(self, stages: list[Stage]) -> Side:
        trace, costs = self._trace, self.costs()
        launches = moved = None
        if trace.has_kernels:
            launches = sum(kernel.calls for kernel in trace.kernels)
            sizes = [(k.calls, n) for k in trace.kernels for n in (k.bytes_read, k.bytes_written)]
            if all(n is not None for _, n in sizes):
                moved = sum(calls * (n or 0) for calls, n in sizes)
        return Side(
            self._label,
            trace.target,
            _title(trace),
            trace.attached,
            sum(len(stage.nodes) for stage in stages),
            costs.flops if costs else None,
            costs.nbytes if costs else None,
            launches,
            moved,
            trace.times.total if trace.times else None,
            trace.sources,
            trace.ready_estimate(),
        )

    def bare_side(self) -> Side:
        """Return a side with no figures, for a comparison of code alone."""
        trace = self._trace
        where = trace.target, _title(trace), trace.attached
        return Side(self._label, *where, 0, None, None, None, None, None, trace.sources)

    def _get(self, what: str, ready: bool, compute: Callable[[], T]) -> T | None:
        if not ready and not self._generate:
            message = f"To compare {what} too, leave out --no-kernels."
            self.findings.append(Finding("skipped", None, message))
            return None
        try:
            return compute()
        except Unavailable as error:
            message = f"Can't compare {what} of `{self._label}`. {error}"
            self.findings.append(Finding("unavailable", None, message))
            return None


def _title(trace: Trace) -> str:
    return trace.target_title + f" on {trace.host}" * bool(trace.host)
