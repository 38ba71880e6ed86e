"""These modules estimate the time of a run on a card. docs/estimates.md explains them."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelext.analysis.timing import (
    attention,
    confidence,
    constants,
    convolutions,
    exchanges,
    launches,
    products,
    sweeps,
)
from kernelext.analysis.timing.beside import Beside
from kernelext.analysis.timing.machine import FLOOR, Bound, Cost, Machine
from kernelext.model.estimate import Step
from kernelext.model.work import Attention, Convolution, Exchange, Product, Recurrence, Sweep, Work
from kernelext.targets.card import Card
from kernelext.targets.cards import rated

_RULES: dict[type, Callable[[Any, Machine], Cost]] = {
    Product: products.cost,
    Recurrence: products.of_recurrence,
    Convolution: convolutions.cost,
    Attention: attention.cost,
    Sweep: sweeps.cost,
    Exchange: exchanges.cost,
}
_OVERLAP = "One that runs beside other kernels counts only for as long as they wait for it."
_NO_OVERLAP = "No other work is taken to run meanwhile."


@dataclass(frozen=True)
class Timed:
    seconds: tuple[float, ...]  # for all of each step's runs, with the device's wait for the host
    bounds: tuple[Bound, ...]
    low: float  # for the whole run
    high: float
    basis: str
    gaps: tuple[str, ...]  # what has no model, and so counts only its launch and its bytes
    families: dict[str, float]  # each kind of kernel's share of the time
    running: tuple[float, ...]  # the part of each of `seconds` that is no wait


class _Call(NamedTuple):
    seconds: float  # on the device
    bound: Bound
    launches: int
    costs: tuple[Cost, ...]


def timed(steps: Sequence[Step], card: Card) -> Timed:
    """Estimate a run. This raises `Unavailable` for an attached card that has no figures."""
    card = rated(card)
    return timed_on(steps, Machine(card, constants.shares(card), constants.KERNELS))


def timed_on(steps: Sequence[Step], machine: Machine) -> Timed:
    """Follow two clocks. The host runs ahead, and the device waits only when it catches up."""
    call_of = functools.cache(functools.partial(_call, machine=machine))
    host = device = 0.0
    seconds: list[float] = []
    running: list[float] = []
    bounds: list[Bound] = []
    runs: dict[Work, float] = collections.defaultdict(float)  # without what is hidden
    beside = Beside(seconds, running)
    for step in steps:
        start, busy = device, 0.0
        host = (max(host, device) if step.waits else host) + launches.before(step)
        bound: Bound = "launches"
        if step.stream:
            call = call_of(work := _work(step))
            host += launches.of_call(step, work, call.launches)
            beside.run(step, host, call.seconds)
            bound = call.bound
        elif step.kernel.language == "cpp":
            host += (busy := step.runs * launches.on_host(step))
            device = max(device, host)
        elif step.runs:
            call = call_of(work := _work(step))
            calling, busy = launches.of_call(step, work, call.launches), step.runs * call.seconds
            busy = machine.unthrottled(busy, device) if call.bound == "arithmetic" else busy
            ready = max(device, host + min(calling, launches.of_call(step, work, 1)))
            first = beside.wait(step.after, ready)
            start += first - ready  # that wait has been counted for what it waits on
            host += step.runs * calling
            device = max(first + busy, host + FLOOR)
            bound = call.bound if device - start < 2 * busy else bound
            runs[work] += step.runs
        beside.ends.setdefault(len(seconds), device)
        seconds.append(device - start)
        running.append(min(busy, device - start))
        bounds.append(bound)
    device = beside.wait(beside.spans, device)
    for at, (begun, _) in beside.spans.items():
        runs[_work(steps[at])] += running[at] / (beside.ends[at] - begun)
        bounds[at] = bounds[at] if seconds[at] <= 2 * running[at] else "launches"
    families: dict[str, float] = collections.defaultdict(float)
    for work, count in runs.items():
        for cost in call_of(work).costs:
            families[cost.family] += count * cost.seconds / device
    families[confidence.LAUNCHES] = 1 - sum(families.values()) if device else 0
    low, high = confidence.factors(families, max(seconds) / device if device else 1, machine.card)
    gaps = tuple(dict.fromkeys(work.gap for work in runs if work.gap))
    basis = confidence.basis(families, machine.card)
    if sent := [work.exchange for work in runs if work.exchange]:
        overlap = _OVERLAP if beside.spans else _NO_OVERLAP
        basis += f" {exchanges.assumed(sent, machine.card)} {overlap}"
    whole = device * low, device * high, basis, gaps, dict(families)
    return Timed(tuple(seconds), tuple(bounds), *whole, tuple(running))


def has_model(step: Step) -> bool:
    return not _work(step).gap


def _work(step: Step) -> Work:
    kernel = step.kernel
    if kernel.work is not None:
        return kernel.work
    return Work((Sweep((kernel.bytes_read or 0) + (kernel.bytes_written or 0)),), gap=kernel.name)


def _call(work: Work, machine: Machine) -> _Call:
    costs = tuple(_RULES[type(part)](part, machine) for part in work.parts)
    count, working = sum(cost.launches for cost in costs), sum(cost.seconds for cost in costs)
    bound = max(costs).bound if working > count * FLOOR else "launches"
    return _Call(working + count * FLOOR, bound, count, costs)
