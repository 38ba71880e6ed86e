"""This module readies a PyTorch cell for timing, both eagerly and under `torch.compile`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch import dynamo, gradients, hooks, tracing
from kernelext.backends.torch.capture import no_operations
from kernelext.backends.torch.eager import triton
from kernelext.backends.torch.executable import Executable, InductorRunner
from kernelext.backends.torch.graphs import Graphs
from kernelext.backends.torch.new_tensors import NewTensors
from kernelext.backends.torch.placement import Placement, check
from kernelext.backends.torch.sharding.refusal import require_one_rank
from kernelext.backends.torch.state import version
from kernelext.backends.torch.timeline import Timeline
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import untouched
from kernelext.cell.sources import Sources
from kernelext.features.bench.subject import Subject, starting, target_of
from kernelext.features.bench.torch import fairness, peaks, profiler
from kernelext.model import Finding, Trace
from kernelext.model.bench import Peaks
from kernelext.support.errors import UsageError
from kernelext.targets import devices, table

_FIRST_STEP = (
    "`{}` has no state yet, so each timed run also creates that state. To time a later step, take "
    "one step in an earlier cell."
)
_PLACING = (
    "The cell makes a tensor or a layer with no device. Putting it on {} adds host time to every "
    "operation, and turns off the fused path of Transformer layers. Give it a device, or make it "
    "in an earlier cell."
)


class Cell:
    def __init__(self, program: Program, request: Request, device: str | None) -> None:
        if request.transforms and not request.grad:
            raise UsageError(
                "In a PyTorch cell, %%bench takes a single --grad and no other transformation. "
                "Call torch.func in the cell instead."
            )
        require_one_rank(program, request, "%%bench")
        self.program, self._request = program, request
        self.device = device or devices.resolve(None, "torch")
        self._device = torch_devices.device(self.device)
        self._in_place: bool | None = None
        reach = Reach.of(program)
        for label, tensor in reach.arrays["torch"].values():
            check(label, tensor, self._device)
        self._dtype = peaks.main_dtype(reach.values("torch"))
        self._new_tensors = NewTensors(program, reach, self._device)
        self.findings = [
            Finding("approximate", None, _FIRST_STEP.format(label))
            for label, value in reach.objects.values()
            if isinstance(value, torch.optim.Optimizer) and not value.state
            if not isinstance(value, torch.optim.SGD) or value.defaults["momentum"]
        ]

    @contextlib.contextmanager
    def subject(self, mode: str) -> Iterator[Subject]:
        program, device = self.program, self._device
        with self._placed() as reach, contextlib.ExitStack() as stack:
            labels = stack.enter_context(gradients.prepared(reach, self._request))
            if device.type != "cuda":
                stack.enter_context(triton.watching(_refuse_launch))
            function: Any = program.for_inspection(self._request.returns, reach.helpers_use)
            arguments = program.arguments(function)
            if mode == "compiled":
                function = stack.enter_context(self._compiled(function, reach, labels))
            else:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Last, as putting it back also puts back the settings of this moment.
            start = stack.enter_context(starting(program, self.findings))
            tensors = start.reach.values("torch")
            state = _state(tensors)
            call: Callable[[], Any] = functools.partial(function, *arguments)
            if self._new_tensors.needs_mode:
                call = functools.partial(self._placing, call, is_eager=mode == "eager")
            if self._request.grad:
                call = _with_backward(call, [t for t in tensors if t.requires_grad])

            def reset() -> None:
                start.restore()
                torch_devices.synchronize(device)

            def has_changed() -> bool:
                # The eager run decides, because Dynamo leaves marks of its own on what it compiles.
                if self._in_place is None:
                    self._in_place = start.has_changed() or _state(tensors) != state
                return self._in_place

            subject = Subject(
                call,
                lambda _: torch_devices.synchronize(device),
                has_changed,
                reset,
                asynchronous=device.type != "cpu",
                compiling=lambda: function.compile_seconds if mode == "compiled" else 0.0,
                threads=torch.get_num_threads() if device.type == "cpu" else None,
            )
            self.findings += hooks.PROFILER.findings()
            if device.type != "mps" and hooks.PROFILER:
                subject.profile = functools.partial(profiler.profile, device)
                subject.peak_bytes = functools.partial(profiler.peak_bytes, device)
            if device.type == "cuda":
                _add_events(subject)
            torch_devices.synchronize(device)
            yield subject
        if mode == "eager" and self._new_tensors.has_placed:
            self.findings.append(Finding("overhead", None, _PLACING.format(self.device)))

    def trace(self) -> Trace:
        """Return the trace of the executable that was timed."""
        return self._trace

    def launch_order(self, trace: Trace) -> dict[str, list[int]]:
        return profiler.launch_order(trace)

    def peaks(self) -> Peaks:
        return peaks.of(self._device, peaks.of_products(self._trace) or self._dtype)

    def _placing(self, call: Callable[[], Any], is_eager: bool) -> Any:
        """Run the cell with its new tensors on the device. One run shows whether it makes any."""
        new_tensors = self._new_tensors
        with new_tensors.mode():
            outputs = call()
        if is_eager and new_tensors.needs_mode:
            new_tensors.needs_mode = new_tensors.has_placed
        return outputs

    @contextlib.contextmanager
    def _placed(self) -> Iterator[Reach]:
        reach = Reach.of(self.program)
        with untouched(reach, self.findings), self._new_tensors.on_device():
            Placement(reach, self._device).lend()
            yield Reach.of(self.program)

    @contextlib.contextmanager
    def _compiled(self, function: Any, reach: Reach, labels: dict[int, str]) -> Iterator[Any]:
        hooks.BENCH.require()
        sources, target = Sources(self.program), table.resolve(target_of(self.device), "torch")
        timeline = Timeline(target, sources, reach, labels)
        timeline.ledger.hold(reach)
        graphs = Graphs(timeline, reach, self._request.grad)
        executable = Executable(function, graphs, InductorRunner(target))
        # Graphs are retained for such inputs, so a compiled backward pass must keep its buffers.
        retained = any(tensor._is_view() or not tensor.is_leaf for tensor in reach.values("torch"))
        with (
            executable.active(dynamo.Watch(function.__code__), sources),
            hooks.functorch_config.patch({"donated_buffer": False} if retained else {}),
        ):
            yield executable
        self.findings += (findings := executable.findings)
        if not (graphs.found or executable.breaks):
            findings.append(no_operations(self.program, reach))
        timed = [timeline.tracing(findings)]
        self._trace = tracing.of_tracings(timed, target, sources, timeline.inputs, False)
        self.findings += fairness.unused(self._trace) if graphs.found else ()


def _refuse_launch(*launch: Any) -> None:
    raise UsageError(
        "A Triton kernel can be timed only on a GPU. Here, that would time its interpreter."
    )


def _state(tensors: list[Any]) -> list[tuple[int | None, int]]:
    """Return a value that differs after a write in place, or a new gradient, on these tensors."""
    return [(version(tensor), id(tensor.grad) if tensor.is_leaf else 0) for tensor in tensors]


def _with_backward(forward: Callable[[], Any], inputs: list[Any]) -> Callable[[], Any]:
    ones = functools.cache(torch.ones)  # so that making them isn't timed

    def ones_like(output: Any) -> Any:
        return ones(output.shape, dtype=output.dtype, device=output.device)

    return lambda: gradients.backward(forward(), inputs, ones_like)


def _add_events(subject: Subject) -> None:
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call = subject.call

    def between_events() -> Any:
        first.record()
        outputs = call()
        last.record()
        return outputs

    subject.call = between_events
    subject.device_seconds = lambda: float(first.elapsed_time(last)) / 1e3
