"""This module runs a cell a few times on lazy tensors, and leaves the notebook as it was."""

import contextlib
import io
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch import gradients, hooks, placement
from kernelext.backends.torch.lazy_watch import Site, Step, Watch
from kernelext.backends.torch.new_tensors import NewTensors
from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.cell.sources import Sources
from kernelext.features.lazy.copies import lazy_copy
from kernelext.support import progress
from kernelext.support.errors import first_line


def run(program: Program, request: Request, sources: Sources) -> list[Step]:
    if request.transforms and not request.grad:
        from kernelext.features.lazy.transformed import Transformed  # it imports Dynamo

        graph = Transformed(program, request, sources)
        return _repeat(graph.step, graph.inputs, graph.where)
    reach = Reach.of(program)
    # What the cell both reads and assigns carries over to the second step.
    function = program.for_inspection(request.returns, reach.helpers_use | set(program.reads))
    wanted = gradients.differentiated(reach, request) if request.grad else None
    tensors = reach.arrays["torch"]
    lazy, kept = torch_devices.device("lazy"), placement.on_host(reach)
    new_tensors = NewTensors(program, reach, lazy)
    copies = {key: lazy_copy(found, wanted, key in kept) for key, found in tensors.items()}
    for key, (_, tensor) in tensors.items():
        if tensor.is_leaf and id(tensor.grad) in copies:
            copies[key].grad = copies[id(tensor.grad)]

    def where() -> Site:
        frames = []
        # Not from this frame: a cycle would keep temporaries alive, and make outputs of them.
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            frames.append((frame, line))
            if frame.f_code is function.__code__:
                stack = tuple((f.f_code.co_filename, n) for f, n in reversed(frames))
                at = sources.shared_operation("lazy", "", stack)
                return Site(at, _modules([f for f, _ in reversed(frames)], reach))
        # After the cell: `--grad` makes its ones, or a view catches up with its base.
        return Site(sources.last_line(), (), request.grad)

    def step() -> Any:
        with new_tensors.mode(), torch.set_grad_enabled(request.grad or torch.is_grad_enabled()):
            outputs = function(*program.arguments(function))
            for _, tensor in gradients.tensors_in(outputs).values():
                if hooks._is_functional_tensor(tensor):
                    hooks._sync(tensor)  # a view takes up what was written to its base
        varied = [copy for copy in copies.values() if copy.requires_grad]
        return outputs, request.grad and gradients.backward(outputs, varied)

    with untouched(reach) as snapshot, new_tensors.on_device():
        snapshot.save_values(tensors=False)  # the cell gets only copies of those
        reach.replace(copies)
        for holder, key, _, name in placement.renamings(reach, lazy):
            reach.put(holder, key, name)
        steps = _repeat(step, {tensors[key].label: copy for key, copy in copies.items()}, where)
    if not (tensors or steps[0].sites):
        raise no_arrays(program)
    return steps


def _repeat(
    step: Callable[[], Any], inputs: dict[str, Any], where: Callable[[], Site]
) -> list[Step]:
    """Run the step twice, and a third time if the second compiles something new."""

    def watched(watch: Watch) -> Any:
        with watch.watching():
            outputs = step()
            watch.end_step("the cell ends")
        return outputs

    torch_devices.device("lazy")
    watched(watch := Watch(inputs, where))
    done = [watch.step]
    for number in ("second", "third"):
        progress.step(f"Running a {number} step")
        done.append((watch := Watch(inputs, where)).step)
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # the first step has printed it
                watched(watch)
        except Exception as error:
            watch.step.failure = first_line(error)
        if watch.step.failure or not watch.step.new_since(done[0]):
            break
    return done


def _modules(frames: list[Any], reach: Reach) -> tuple[str, ...]:
    """Name each module that is being called, as its parent names it."""
    calls = (f.f_locals["self"] for f in frames if f.f_code is hooks.call_module.__code__)
    labels = [
        reach.objects[id(m)].label if id(m) in reach.objects else type(m).__name__ for m in calls
    ]
    pairs = zip(["", *labels], labels, strict=False)
    return tuple(label.removeprefix(parent).lstrip(".") or label for parent, label in pairs)
