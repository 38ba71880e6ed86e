"""This module builds the explorer's messages about an estimate, and about kernels' boundaries."""

from collections.abc import Iterable

from kernelext.analysis.estimate import described
from kernelext.model import Trace
from kernelext.model.boundary import Boundary
from kernelext.support.wording import in_memory
from kernelext.views.trace import answers, messages

_MOST_BOUNDARIES = 3000


def outlook_payload(trace: Trace) -> messages.Outlook:
    """Return what is known of a target's estimate and boundaries without compiling."""
    boundaries = boundaries_payload(trace.ready_boundaries() or (), with_edges=False)
    estimate = estimate_payload(trace) if trace.ready_estimate() else None
    return messages.Outlook(estimate, boundaries)


def estimate_payload(trace: Trace) -> messages.Estimate:
    estimate, answer = trace.estimate, answers.answer(trace)
    assert answer is not None
    is_shown = estimate.capacity and " of " in answer.memory
    is_close = estimate.is_tight or estimate.is_over_default
    return messages.Estimate(
        launches=answer.launches,
        time=answer.time,
        memory=answer.memory,
        verdict="over" if estimate.fits is False else "tight" if is_close else "",
        filled=estimate.peak_bytes / estimate.capacity if estimate.capacity and is_shown else None,
        basis=estimate.basis,
        seconds=estimate.seconds,
        kernels=estimate.running or estimate.kernels,
        waiting=estimate.waiting,
        at_least={at: least for at in estimate.unmodelled if (least := estimate.at_least(at))},
        heat=estimate.by_origin,
        has_backward=trace.has_kernels and any(kernel.backward for kernel in trace.kernels),
        bounds=list(estimate.bounds.items()),
        lines=list(estimate.lines.items()),
        peak=estimate.peak_bytes,
        peak_line=estimate.peak_line,
        kinds=[(kind, n, in_memory(n)) for kind, n in estimate.memory.items() if n],
        largest=[
            (described(each), each.kind, each.nbytes, in_memory(each.nbytes), each.origins)
            for each in estimate.largest
            if each.nbytes >= estimate.peak_bytes / 200
        ],
    )


def boundaries_payload(found: Iterable[Boundary], with_edges: bool) -> list[messages.Boundary]:
    """Return the boundaries, largest first. Only a graph needs them all, and their edges."""
    ordered = sorted(found, key=answers.total_bytes, reverse=True)
    return [
        messages.Boundary(
            *(each.producer.name, each.consumer.name, each.nbytes, each.count, each.reason),
            *(each.quote, each.line, each.origins, each.edges if with_edges else ()),
        )
        for each in ordered[: None if with_edges else _MOST_BOUNDARIES]
    ]
