"""This module runs a cell under `torch.compile`. Every magic that compiles PyTorch uses it."""

import contextlib
import functools
import re
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from kernelext.backends.torch import compile_arguments, dynamo, hooks, output_labels, user_caches
from kernelext.backends.torch.graphs import Compiled, Graphs, frames_of, interpreter
from kernelext.backends.torch.inductor import guarded
from kernelext.backends.torch.inductor.inference import as_no_grad
from kernelext.backends.torch.inductor.lowering import Lowering
from kernelext.backends.torch.parts import Graph
from kernelext.backends.torch.state import overrides
from kernelext.cell.sources import Sources
from kernelext.model import Finding
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.targets.table import Target

_FAULTS = re.compile("index out of bounds|ZeroDivisionError")
_LATER_GRAPH = "A later run compiled another graph. The kernels shown are those of the first run."
_INLINED = "torch.func needs one graph, so the arguments of this `torch.compile` are ignored."


class CompileFailed(Unavailable):
    """Dynamo traced the cell, and the compiler behind it raised an error."""


class Runner(Protocol):
    """A Runner decides how each of Dynamo's graphs runs: as Inductor's kernels, or eagerly."""

    def compiled(self, traced: Compiled, examples: list[Any]) -> None:
        """Receive a new graph, from inside Dynamo's back end."""

    def run(
        self, traced: Compiled, graph: Graph, arguments: list[Any], eager: Callable[[], Any]
    ) -> Any:
        """Return the outputs of one call of a graph. `eager` computes them with no compiler."""


class InductorRunner:
    """This runner compiles each graph with Inductor, and reads the kernels from that very run."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def compiled(self, traced: Compiled, examples: list[Any]) -> None:
        lowering = Lowering(self._target, traced.unplaced.package.input_count)
        # The backward graph is compiled on first use, when these options may no longer be set.
        options = overrides(hooks.inductor_config) if hooks.OPTIONS else {}
        module = as_no_grad(traced.module)
        traced.function = lowering.compile(module, examples, config_patches=options)
        traced.unplaced.running[self._target.name] = lowering.results

    def run(
        self, traced: Compiled, graph: Graph, arguments: list[Any], eager: Callable[[], Any]
    ) -> Any:
        return traced.function(*arguments)


class Executable:
    """An Executable is a cell's function under `torch.compile`. Call it inside `active`.

    Given `graphs`, it records each graph that its first call runs, and so it knows its own kernels.
    It then leaves nothing in Dynamo's caches, and its graphs run as `runner` says, or else eagerly.
    Without `graphs` it is a plain `torch.compile`, whose work is kept for the next run.
    """

    watch: dynamo.Watch  # only while it is active, because a watch holds on to the cell's values
    transforms = False  # whether torch.func is to transform the cell, which must then be one graph
    checks = False  # whether the user's compiled functions get graphs of their own, as when called

    def __init__(
        self,
        function: types.FunctionType,
        graphs: Graphs | None = None,
        runner: Runner | None = None,
    ) -> None:
        hooks.DYNAMO.require()
        self.function, self.graphs, self.runner = function, graphs, runner
        self.installed: list[str] = []  # the global names that Dynamo's code for it needs
        self.breaks: list[Finding] = []  # these still hold when it runs again from the cache
        self.compile_seconds = 0.0  # since `active` began
        self._is_first_call = True
        options = {"backend": user_caches.private_backend, "dynamic": False} if graphs else {}
        self._call = torch.compile(function, **options)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._call(*arguments)
        except BaseException as error:
            self.watch.correct(error)
            raise
        finally:
            self._is_first_call = False

    @property
    def _compiles(self) -> bool:
        return not self.graphs or isinstance(self.runner, InductorRunner)

    @property
    def findings(self) -> list[Finding]:
        lost = [
            hooks.NEW_GLOBALS,
            hooks.GUARD_TIMING,
            hooks.COMPILE_ARGUMENTS,
            hooks.ATTENTION_ORDER,
        ]
        lost += [hooks.GUARDED] * self._compiles
        if self.graphs:
            lost += [hooks.MODE_LINES, hooks.OUTPUT_LABELS, hooks.TRITON_WITHOUT_GPU]
        missing = [finding for group in lost for finding in group.findings()]
        return [*self.breaks, *missing, *hooks.missing_for_state()]

    @contextlib.contextmanager
    def active(self, watch: dynamo.Watch, sources: Sources) -> Iterator[None]:
        """Hook Dynamo for the length of a `with` block, and let `watch` see what it does."""
        if self._call is self.function or hooks.dynamo_config.disable:
            raise Unavailable(
                "torch.compile is turned off. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
            )
        self.watch, watch.installed, self.compile_seconds = watch, self.installed, 0.0
        hooked = user_caches.apart(watch, self.compile_graph) if self.graphs else self._plainly()
        inlined: list[Finding] = []

        def on_inlined() -> None:
            stack = hooks.TracingContext.extract_stack()
            frames = [(frame.filename, frame.lineno) for frame in stack]
            inlined.append(sources.finding("approximate", frames, _INLINED))

        honouring = compile_arguments.honouring(
            self._call,
            on_inlined if self.transforms else None,
            each_alone=self.checks and not self.transforms,
        )
        guarding = guarded.compiling() if self._compiles else contextlib.nullcontext()
        try:
            with hooked, honouring, guarding, self._timing_compilation():
                yield
        except hooks.ShortenTraceback as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, UsageError):
                raise cause from None
            raise CompileFailed(f"torch.compile failed. {first_line(cause)}") from error
        finally:
            del self.watch
            if self.compile_seconds or watch.events:
                lists_all = self.graphs and self.graphs.recorder
                self.breaks = watch.findings(sources, with_usual=not lists_all) + inlined

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        def compile_graph(inductor: Any, backend: Any, module: Any, *args: Any, **kw: Any) -> Any:
            frames = {node: frames_of(node) for node in module.graph.nodes}
            compiled, code = (
                inductor(backend, as_no_grad(module), *args, **kw),
                self.watch.converting,
            )
            owner = weakref.ref(self)  # Dynamo keeps what is returned

            def run(*arguments: Any) -> Any:
                try:
                    return compiled(*arguments)
                except RuntimeError as error:
                    if not _FAULTS.search(str(error)) or not (present := owner()):
                        raise
                    fault = error
                # Eager raises what the plain cell would, and from the right line.
                blame = functools.partial(present.watch.blame, function=code)
                copies = hooks.tree_map_only(torch.Tensor, torch.clone, arguments)
                interpreter(module, frames, blame).run(*copies)
                raise fault

            return run

        with (
            compile_arguments.calling_caches(),
            hooks.RUN_ON.wrapping({"_TorchCompileInductorWrapper.__call__": compile_graph}),
            dynamo.watching(self.watch),
            # Traced, NumPy code would run as torch operations, with other types and random numbers.
            hooks.dynamo_config.patch(trace_numpy=False),
            # Or code from an earlier run would skip a module's hook that was added since.
            hooks.dynamo_config.patch(skip_nnmodule_hook_guards=False),
            # With eager's random operators, a seed gives the numbers that the plain cell gets.
            hooks.inductor_config.patch(fallback_random=True),
        ):
            yield

    def read(self, module: Any, examples: list[Any]) -> Compiled:
        assert self.graphs
        start = time.perf_counter()
        traced = self.graphs.read(module, examples)
        if self.watch.is_last(module) and hooks.OUTPUT_LABELS:
            traced.unplaced.outputs = output_labels.labels(module)
        self.compile_seconds -= time.perf_counter() - start  # torch.compile doesn't do that work
        return traced

    def compile_graph(self, module: Any, examples: list[Any]) -> Callable[..., Any]:
        """This is the back end that Dynamo calls with each graph that it has traced."""
        graphs, runner, watch, code = self.graphs, self.runner, self.watch, self.watch.converting
        traced = self.read(module, examples)
        if not self._is_first_call:
            watch.events.append(dynamo.Event("approximate", watch.callers(), _LATER_GRAPH))
        if runner:
            runner.compiled(traced, examples)

        def run(*arguments: Any) -> Any:
            if traced.function and not self._is_first_call:  # add nothing to a run that is timed
                return traced.function(*arguments)
            assert graphs
            graph = graphs.place(traced, list(arguments), watch.callers(running=code))
            blame = functools.partial(watch.blame, function=code)
            eager = functools.partial(traced.run, graphs, list(arguments), blame)
            outputs = runner.run(traced, graph, list(arguments), eager) if runner else eager()
            return graphs.noting_backward(graph, outputs)

        return run

    @contextlib.contextmanager
    def _timing_compilation(self) -> Iterator[None]:
        """Dynamo calls back around each compilation, and around a backward graph's first use."""
        started = 0.0
        compiles = self._compiles

        def on_start(*_: Any) -> None:
            nonlocal started
            if compiles:
                progress.step("Compiling with torch.compile")
            started = time.perf_counter()

        def on_end(*_: Any) -> None:
            self.compile_seconds += time.perf_counter() - started
            if compiles:
                progress.step("Running")

        handler = hooks.callback_handler
        handler.register_start_callback(on_start)
        handler.register_end_callback(on_end)
        try:
            yield
        finally:
            handler.remove_start_callback(on_start)
            handler.remove_end_callback(on_end)
