"""This module turns a back end's Plan into an Estimate: time by kernel and line, and memory."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import psutil

from kernelext.analysis.timing import has_model, timed
from kernelext.model import Kernel, modules
from kernelext.model.estimate import KINDS, Arrays, Estimate, Plan
from kernelext.model.source import innermost_line
from kernelext.model.times import Times
from kernelext.support.errors import Unavailable
from kernelext.support.garbage import uncollected
from kernelext.support.wording import clip, in_memory, short_type
from kernelext.targets.cards import rated
from kernelext.targets.table import Target

_MOST_LISTED, _MOST_NAMED = 8, 3  # groups of arrays: in `largest`, and in a sentence
_ON_CPU = "No time is estimated for the CPU, since `%%bench` can measure it."
_SCALAR = 8  # bytes


@uncollected()
def of(plan: Plan, target: Target, rows: int) -> Estimate:
    """`rows` counts the trace's kernels."""
    try:
        if not target.card:
            raise Unavailable(_ON_CPU)
        target = dataclasses.replace(target, card=(card := rated(target.card)))
        time = timed(plan.steps, card)
    except Unavailable as reason:
        return _of_memory(plan, target, str(reason), plan.gaps)
    unmodelled = [f"the work of `{name}`" for name in time.gaps]
    gaps = (*plan.gaps, *plan.time_gaps, *unmodelled)
    kernels, running = [0.0] * rows, [0.0] * rows
    bounds: dict[str, float] = collections.defaultdict(float)
    steps = zip(plan.steps, time.seconds, time.running, time.bounds, strict=True)
    for step, seconds, own, bound in steps:
        bounds[bound] += seconds
        if step.row is not None:
            kernels[step.row] += seconds
            running[step.row] += own
    lacking = {step.row for step in plan.steps if not has_model(step)}
    times, launched = Times(time.seconds, 0), [step.kernel for step in plan.steps]
    by_origin = times.by_origin(launched, plan.work)
    return dataclasses.replace(
        _of_memory(plan, target, time.basis, gaps),
        seconds=sum(time.seconds),
        low=time.low,
        high=math.inf if gaps else time.high,
        bound=max(bounds, key=bounds.__getitem__, default=None),
        kernels=tuple(kernels),
        running=tuple(running),
        lines=times.by_line(launched, by_origin),
        modules=_by_module(by_origin, launched),
        bounds=dict(sorted(bounds.items(), key=lambda item: -item[1])),
        by_origin=by_origin,
        unmodelled=tuple(row for row in range(rows) if row in lacking),
    )


def _of_memory(plan: Plan, target: Target, basis: str, gaps: tuple[str, ...]) -> Estimate:
    """Return an estimate that has no times."""
    memory = {kind: sum(x.nbytes for x in plan.alive if x.kind == kind) for kind in KINDS}
    peak, line = sum(memory.values()), innermost_line(plan.peak_origins)
    capacity = (target.card.memory_bytes or None) if target.card else psutil.virtual_memory().total
    is_over = capacity is not None and peak > capacity
    largest = _grouped(plan.alive)[:_MOST_LISTED]
    bound = f"This is a lower bound, as it leaves out {_listed(gaps)}." * bool(gaps)
    return Estimate(
        *(None, None, None, None, (), {}),
        peak_bytes=peak,
        capacity=capacity,
        fits=False if is_over else None if plan.gaps or capacity is None else True,
        memory=memory,
        basis=" ".join(filter(None, (bound, basis, *plan.notes))),
        gaps=gaps,
        peak_is_whole=not plan.gaps,
        peak_line=line,
        peak_origins=plan.peak_origins,
        largest=largest,
        is_over_default=plan.is_over_default,
        module_bytes=_held_by_module(plan),
        shortfall=_shortfall(peak - (capacity or 0), target, largest) if is_over else None,
    )


def _by_module(by_origin: Mapping[int, float], kernels: Iterable[Kernel]) -> dict[str, float]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for origin in {origin for kernel in kernels for origin in kernel.origins}:
        for module in origin.modules:
            seconds[module.path] += by_origin[origin.id]
    return dict(sorted(seconds.items()))


def _held_by_module(plan: Plan) -> dict[str, int]:
    """An array belongs to the module that computes it, or else to the one that its name has."""
    chains = {origin.modules for step in plan.steps for origin in step.kernel.origins}
    paths = modules.by_words({module.path for chain in chains for module in chain})
    nbytes: collections.Counter[str] = collections.Counter()
    for each in plan.alive:
        made_in = each.origins[-1].module if each.origins else ""
        nbytes[made_in or modules.owner(each.name, paths)] += each.nbytes
    return dict(nbytes)


def any_layer(path: str) -> str:
    """Write a module's path so that it stands for each of a list's layers: `layers[*].mlp`."""
    return re.sub(r" #\d+", "", re.sub(r"\[\d+\]", "[*]", path))


def _grouped(alive: Iterable[Arrays]) -> tuple[Arrays, ...]:
    """Add up what one variable holds, and the like arrays that one line makes in each layer."""
    groups = collections.defaultdict(list)
    for each in alive:
        if each.origins:
            module = any_layer(each.origins[-1].module)
            is_state = each.kind in ("gradients", "optimizer")  # one for each weight, of any shape
            like = ("", None) if is_state else (module, each.value)
            groups[each.kind, innermost_line(each.origins), *like].append(each)
        else:
            groups[each.kind, None, re.split(r"[.\[]", each.name)[0], None].append(each)

    def added(kind: str, name: str, parts: list[Arrays]) -> Arrays:
        values = {part.value for part in parts if part.nbytes > _SCALAR} or {parts[0].value}
        origins = tuple({origin.id: origin for part in parts for origin in part.origins}.values())
        name = parts[0].name if len(parts) == 1 and not origins else name
        value = values.pop() if len(values) == 1 else None
        return Arrays(name, kind, sum(part.nbytes for part in parts), len(parts), value, origins)

    found = (added(kind, name, parts) for (kind, _, name, _), parts in groups.items())
    return tuple(sorted(found, key=lambda each: -each.nbytes))


def _shortfall(excess: int, target: Target, largest: Sequence[Arrays]) -> str:
    named = "; ".join(f"{in_memory(x.nbytes)} of {described(x)}" for x in largest[:_MOST_NAMED])
    return (
        f"The peak is here, at an estimated {in_memory(excess)} more than {target.name} has. "
        f"Largest at that point: {named}."
    )


def described(arrays: Arrays) -> str:
    """Return words such as "activations from line 3 in `model.mlp` (f32[8,512])"."""
    line = innermost_line(arrays.origins)
    words = {"optimizer": "optimizer state", "other": "other arrays"}.get(arrays.kind, arrays.kind)
    words += f" from line {line}" * bool(line) + f" in `{clip(arrays.name, 60)}`" * bool(
        arrays.name
    )
    if arrays.value:
        times = f"{arrays.count} \u00d7 " * (arrays.count > 1)
        words += f" ({times}{short_type(arrays.value.dtype, arrays.value.shape)})"
    return words


def _listed(gaps: Sequence[str]) -> str:
    *others, last = [*gaps[:4], *[f"{len(gaps) - 4} more"] * (len(gaps) > 4)] or [""]
    return f"{', '.join(others)}, and {last}" if others else last
