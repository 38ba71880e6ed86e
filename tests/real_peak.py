"""This module measures a real run's peak of memory on the CPU, from the allocator's own events."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile, record_function


def real_peak(cell, names, compiled):
    """Run a cell three times, and return the last run's peak with what `names` held before it."""
    scope = dict(names)
    exec("def step():\n    " + cell.strip().replace("\n", "\n    "), scope)
    step = torch.compile(scope["step"]) if compiled else scope["step"]
    step()
    # The profiler reports a free only if it saw the allocation, so it starts a run early.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
        storages = (getattr(t, "_local_tensor", t).untyped_storage() for t in _tensors(names))
        held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        with record_function("last run"):
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    last = itertools.dropwhile(lambda event: event.name() != "last run", events)
    changes = [event.nbytes() for event in last if event.name() == "[memory]"]
    return held + max(itertools.accumulate(changes, initial=0))


def _tensors(names):
    for value in names.values():
        if isinstance(value, torch.nn.Module):
            yield from (*value.parameters(), *value.buffers())
            yield from (each.grad for each in value.parameters() if each.grad is not None)
        elif isinstance(value, torch.optim.Optimizer):
            yield from (each for state in value.state.values() for each in state.values())
        elif torch.is_tensor(value):
            yield value
