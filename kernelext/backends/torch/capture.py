"""This module captures a cell's graphs, and runs no more of the cell than graph breaks demand."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from kernelext.backends.torch import breaks, dynamic, dynamo, gradients, hooks
from kernelext.backends.torch.eager import triton
from kernelext.backends.torch.eager.launched import Describer, Launched
from kernelext.backends.torch.eager.recorder import Recorder, TooMany
from kernelext.backends.torch.executable import Executable, Runner
from kernelext.backends.torch.graphs import Graphs, frames_of
from kernelext.backends.torch.on_target.cell import OnTarget
from kernelext.backends.torch.parts import Graph, Tracing
from kernelext.backends.torch.sharding.cell import as_one_rank
from kernelext.backends.torch.timeline import Timeline
from kernelext.backends.torch.transforms import Refused, Transformation
from kernelext.backends.torch.triton import NEEDS_A_GPU
from kernelext.backends.torch.triton.call import KernelError, tensors_in
from kernelext.backends.torch.triton.launcher import Launcher
from kernelext.backends.torch.triton.portable import jit_of
from kernelext.cell.framework import no_arrays
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.cell.snapshot import Snapshot, untouched
from kernelext.cell.sources import Frame, Sources
from kernelext.model import Finding
from kernelext.support.errors import UsageError, at_line
from kernelext.targets.table import Target

_ASKS = "it asked which device it is on"
_ON_HOST = "`{}` of `{}` is on the CPU, which a Triton kernel can't reach. Move it to the GPU."
_ASKS_DEVICE = {"is_cuda", "is_cpu", "is_mps"}


class Observer(Runner, Protocol):
    def start(self, reach: Reach) -> None:
        """Receive what the cell reaches, just before a cell that isn't transformed runs."""

    def finish(self, outputs: dict[str, Any]) -> None:
        """Receive the cell's outputs, by label."""


class _Finished(BaseException):
    """The last graph is captured. This isn't an Exception, so nothing on the way catches it."""


class _Inspection(Executable):
    """This executable stops the cell as soon as it has the graphs that are needed."""

    grad = False
    whole: tuple[Any, ...] = ()  # that graph and its inputs, if the cell has no other
    last: Graph | None = None  # the graph that ends the cell, if it didn't have to run

    def compile_graph(self, module: Any, examples: list[Any]) -> Callable[..., Any]:
        assert self.graphs and self.graphs.recorder
        is_last = self.watch.is_last(module)
        # An eager operator's backward pass is known only by running it.
        must_run = self.runner or (self.grad and self.graphs.recorder.is_differentiable)
        if self.transforms:
            self.whole = (module, examples) if is_last else ()
        elif is_last and not must_run:
            traced = self.read(module, examples)
            self.last = self.graphs.place(traced, examples, self.watch.callers())
        else:
            return super().compile_graph(module, examples)
        raise _Finished


class Capture:
    """A Capture runs a cell once as on a target, and leaves the notebook as it was."""

    timeline: Timeline

    def __init__(
        self,
        program: Program,
        request: Request,
        target: Target,
        sources: Sources,
        launcher: Launcher | None = None,
    ) -> None:
        """`launcher` runs the cell's hand-written Triton kernels."""
        self._launcher = launcher or Launcher(target)
        self._launcher.refused = self._cannot_compile
        self._program, self._request, self._sources = program, request, sources
        self._findings: list[Finding] = []
        self._describe = Describer(target)
        self._on_target = OnTarget(target, self._note, self._asked)

    def run(self, observer: Observer | None = None) -> Tracing:
        """Trace the cell. With an observer, all of it runs, and the observer sees each graph."""
        program, request = self._program, self._request
        if request.eager and request.transforms and not request.grad:
            raise UsageError(
                "--eager works with one --grad, but not with --jvp, --vmap or a second --grad. "
                "Leave out --eager, or call torch.func in the cell."
            )
        with contextlib.ExitStack() as stack:
            snapshot, reach, function = self._place(stack, at_once=bool(observer))
            self.timeline.ledger.hold(reach)
            self._recorder = Recorder(self.timeline, whole=request.eager)
            if reach.mentions & _ASKS_DEVICE or {"device", "type"} <= reach.mentions:
                stack.callback(self.timeline.depends, "kind", (), _ASKS)
            if request.eager:
                self._eagerly(function, snapshot)
            else:
                self._under_dynamo(function, snapshot, reach, observer)
            self.timeline.ledger.close()  # while the optimizer still has its new state
        self._findings += self._recorder.findings
        tracing = self.timeline.tracing(self._findings, request.eager)
        if (
            request.grad
            and tracing.order
            and not _has_backward(tracing)
            and not self._is_cut_short()
        ):
            raise UsageError(gradients.NO_GRADIENT)
        if not (tracing.order or any(f.kind != "missing_hook" for f in tracing.findings)):
            self._findings.append(no_operations(program, reach))
            return self.timeline.tracing(self._findings, request.eager)
        return tracing

    @contextlib.contextmanager
    def plainly(self) -> Iterator[tuple[Callable[[], dict[str, Any]], Reach]]:
        """Yield a function that runs the cell with no compiler, and what the cell reaches."""
        with contextlib.ExitStack() as stack:
            snapshot, reach, function = self._place(stack, at_once=True)
            snapshot.save_values()
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(triton.watching(self._launcher.launch))
            yield lambda: function(*self._program.arguments(function)), reach

    def _place(self, stack: contextlib.ExitStack, at_once: bool) -> tuple[Snapshot, Reach, Any]:
        """Put the cell on its target until the stack closes, and return it as a function."""
        program, request, on_target = self._program, self._request, self._on_target
        snapshot = stack.enter_context(untouched(Reach.of(program), self._findings))
        self.timeline = Timeline(on_target.target, self._sources, snapshot.reach, {})
        stack.enter_context(on_target.running(snapshot, at_once))
        reach = Reach.of(program) if on_target.has_moved else snapshot.reach
        stack.enter_context(on_target.mode.active())
        self._launcher.has_gpu = on_target.mode.is_real and on_target.mode.device.type == "cuda"
        self.timeline.labels |= stack.enter_context(gradients.prepared(reach, request))
        stack.enter_context(
            as_one_rank(
                reach, request, on_target.mode, self.timeline, self._note, self._is_cut_short
            )
        )
        return snapshot, reach, program.for_inspection(request.returns, reach.helpers_use)

    def _is_cut_short(self) -> bool:
        return any(finding.kind == "incomplete" for finding in self._findings)

    def _eagerly(self, function: Any, snapshot: Snapshot) -> None:
        snapshot.save_values()
        may_compile = "torch._dynamo" in sys.modules or "compile" in snapshot.reach.mentions
        stance = torch.compiler.set_stance("force_eager") if may_compile else None
        with stance or contextlib.nullcontext(), self._recording():
            self._finish(function(*self._program.arguments(function)))
        self._findings += hooks.missing_for_state()

    def _under_dynamo(
        self, function: Any, snapshot: Snapshot, reach: Reach, observer: Observer | None
    ) -> None:
        program, request, on_target = self._program, self._request, self._on_target
        symbolic = dynamic.mark(reach, request)
        watch = dynamo.Watch(function.__code__, on_converted=snapshot.save_values)
        graphs = Graphs(self.timeline, reach, request.grad, self._recorder, on_target.mode.is_real)
        executable = _Inspection(function, graphs, observer)
        executable.grad, executable.checks = request.grad, bool(observer)
        executable.transforms = bool(request.transforms) and not request.grad
        transformation = executable.transforms and Transformation(Reach.of(program), request)
        if observer and not transformation:
            observer.start(reach)
        reach.replace(reach.excerpts())
        # Without a GPU, Dynamo wouldn't recognise a Triton kernel.
        with_triton = {"has_triton": lambda **_: bool(sys.modules.get("triton"))}
        with contextlib.suppress(_Finished), self._recording():
            with (
                executable.active(watch, self._sources),
                on_target.under_dynamo(),
                hooks.TRITON_WITHOUT_GPU.replacing(with_triton),
            ):
                outputs = executable(*program.arguments(function))
            if observer and not transformation:
                observer.finish(outputs)
            elif not transformation:
                self._finish(outputs)
        # To Dynamo, what ends the trace looks like an exception of the user's.
        is_cut = self._is_cut_short()
        self._findings[:0] = [
            each for each in executable.findings if not (is_cut and breaks.RAISES in each.message)
        ]
        self._findings += dynamic.fixed(symbolic, graphs.found)
        for frames in watch.questions:
            self.timeline.depends("kind", frames, _ASKS)
        if transformation and not self._is_cut_short():
            _require_one_graph(watch.findings(self._sources), bool(executable.whole), program)
            if observer:
                snapshot.save_values()
            _transformed(transformation, executable.whole, graphs, observer)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Record eager operators, and end the trace where it needs what only the device has."""
        mode, sites = self._on_target.mode, self.timeline.sites
        mode.watcher, sites.root = self._recorder, sys._getframe(2)
        mode.sharded = self._recorder.sharded
        try:
            with gradients.uncompiled(), triton.watching(self._launched):
                yield
        except Exception as error:
            is_long = isinstance(error, TooMany)
            reason = str(error) if is_long else self._on_target.obstacle(error)
            if reason is None:
                raise
            passed = traceback.walk_tb(error.__traceback__)
            frames = [(frame.f_code.co_filename, line) for frame, line in passed]
            message = f"The trace ends here, because {reason}."
            self._findings.append(self._sources.finding("incomplete", frames, message))
        finally:
            mode.watcher = mode.sharded = sites.root = None

    def _finish(self, outputs: dict[str, Any]) -> None:
        """Name the outputs and, for `--grad`, run the backward pass if part of it is eager."""
        recorder = self._recorder
        found = dict(gradients.tensors_in(outputs).values())
        recorder.outputs(found)
        ends = [tensor for tensor in found.values() if tensor.requires_grad]
        if self._request.grad and ends and recorder.is_differentiable:
            with recorder.covering([], False):
                ones = [torch.ones_like(end) for end in ends]
            recorder.is_own_backward = True
            torch.autograd.backward(ends, ones)

    def _note(self, kind: str, message: str, frames: list[Frame] | None = None) -> None:
        """Make a finding at `frames` in a graph, with None at this place, or with [] at none."""
        here = self.timeline.sites.here().frames if frames else ()
        where = self._frames() if frames is None else (*here, *frames)
        self._findings.append(self._sources.finding(kind, where, message))

    def _asked(self, scope: str, what: str = _ASKS) -> None:
        self.timeline.depends(scope, self._frames(), what)

    def _frames(self) -> tuple[Frame, ...]:
        stack = hooks.TracingContext.extract_stack()  # if Dynamo is at work on the cell
        return (*self.timeline.sites.here().frames, *((f.filename, f.lineno) for f in stack))

    def _launched(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_eager = not self._recorder.is_covering
        launched = self._described(kernel, grid, args, kwargs) if is_eager else None
        named = dict(zip(jit_of(kernel).arg_names, args, strict=False)) | kwargs
        on_host = [name for name, each in named.items() if any(t.is_cpu for t in tensors_in(each))]
        if self._on_target.target.device_type != "cuda":
            self._on_target.refuse(NEEDS_A_GPU, scope="kind")
        # The values of a user's own operator are computed with all of its tensors on the host.
        elif on_host and not all(tensor.is_cpu for tensor in tensors_in(tuple(named.values()))):
            self._on_target.refuse(_ON_HOST.format(on_host[0], jit_of(kernel).__name__))
        try:
            return self._launcher.launch(kernel, grid, args, kwargs)
        finally:  # after what its `pre_hook` runs
            self._recorder(launched, args, kwargs, None)

    def _described(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Launched:
        try:
            with self._recorder.covering([], False):  # each candidate's `pre_hook` runs
                return self._describe(kernel, grid, args, kwargs)
        except UsageError as error:  # without a GPU, the launch itself is about to raise it
            name = jit_of(kernel).__name__
            self._note("unavailable", f"`{name}` is listed without its code or bytes. {error}")
            return Launched(name, None, [], [])

    def _cannot_compile(self, error: KernelError) -> None:
        if not self._recorder.is_covering:  # Inductor says so for a graph's kernels
            self._on_target.refuse(error.summary)


def _has_backward(tracing: Tracing) -> bool:
    return any(backward or part.backward_tags for part, backward in tracing.order)


def no_operations(program: Program, reach: Reach) -> Finding:
    """Return the finding for a cell with no graph, or raise if it has no tensors at all."""
    if not reach.arrays["torch"]:
        raise no_arrays(program)
    return Finding("no_outputs", program.body[-1].lineno, "The cell does no tensor operation.")


def _require_one_graph(breaks: list[Finding], has_graph: bool, program: Program) -> None:
    for finding in breaks:
        raise at_line(
            finding.line,
            f"torch.func needs the cell to be one graph, and it breaks here. {finding.message}",
        )
    if not has_graph:
        raise at_line(program.body[-1].lineno, "the cell has no tensor operation to transform.")


def _transformed(
    transformation: Transformation,
    whole: tuple[Any, ...],
    graphs: Graphs,
    observer: Observer | None,
) -> None:
    try:
        module, inputs, labels = transformation.apply(*whole)
    except Refused as refusal:
        frames, sources = frames_of(refusal.node) if refusal.node else (), graphs.timeline.sources
        message = f"torch.func can't transform this{sources.describe(frames)}. {refusal}"
        raise at_line(sources.cell_line(frames), message) from refusal
    with torch.no_grad():  # the graph holds its own derivatives
        traced = graphs.read(module, inputs)
        graph = graphs.place(traced, inputs, ())
        graph.outputs = tuple(labels)
        if observer:
            observer.compiled(traced, inputs)
            eager = functools.partial(traced.run, graphs, inputs, lambda frames: None)
            outputs = observer.run(traced, graph, inputs, eager)
            observer.finish(dict(zip(labels, outputs, strict=True)))
