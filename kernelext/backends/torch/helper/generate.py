"""This module generates a target's code from fake tensors, and stops before that is compiled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelext.backends.torch import hooks
from kernelext.backends.torch.helper import absent_device, attention, caveats, retarget
from kernelext.backends.torch.inductor import inference, operators, provenance, serialize
from kernelext.backends.torch.inductor.launches import Launches, Step
from kernelext.backends.torch.inductor.lowering import Lowering
from kernelext.backends.torch.inductor.package import Package, never_run
from kernelext.backends.torch.inductor.recipe import Generated, Note
from kernelext.backends.torch.inductor.settings import Settings, for_showing
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

_CPU = torch.device("cpu")


class Lowered(NamedTuple):
    """This is what it takes to run a wrapper, and to tell what each of its launches should give."""

    module: Any  # the ATen graph, after Inductor's passes
    constants: dict[str, Any]
    steps: dict[int, Step]


class _Written(BaseException):
    """The source is written. Compiling it is most of a torch.compile, and isn't needed."""


def warm(target: Target) -> None:
    """Inductor imports much and traces its patterns on first use, so give it a first use."""
    module = torch.fx.symbolic_trace(lambda x: (x.sum(),))
    graph = serialize.dumps(module, serialize.all_inputs(module, [torch.ones(2)]))
    generate(Package(Settings.now(), dynamo=graph), target, False)


def generate(package: Package, target: Target, backward: bool) -> list[Generated]:
    build = Build(package, target, backward)
    build.run()
    return build.results


def placement(package: Package, target: Target) -> Any:
    """Return where tensors go on a real device, or None if they stay where they were traced."""
    return None if package.traced_on == target.device_type else absent_device.device(target)


class Build(Lowering):
    """A Build lowers a graph that came from the notebook, for a target that may not be attached.

    `load` makes a wrapper callable. If it is given, `run` returns a function that runs the graph.
    """

    def __init__(
        self,
        package: Package,
        target: Target,
        backward: bool,
        load: Callable[[Generated, Lowered], Any] | None = None,
        on_step: Callable[[str, Any], None] | None = None,
    ) -> None:
        super().__init__(target, package.input_count, on_step)
        self._package, self._target, self._backward, self._load = package, target, backward, load
        self._device = absent_device.device(target)
        self._has_device = bool(load) and target.attached  # whether this process can use it
        self._traced_there = package.traced_on == self._device.type
        # The notebook's ATen graphs are exact for the device that the cell's tensors are on.
        self._is_exact = self._traced_there and bool(package.aten) and not (load and package.dynamo)
        self._from_dynamo = package.dynamo is not None and not self._is_exact
        self._notes: list[Note] = []

    def run(self) -> Any:
        if self._package.failure and not self._from_dynamo:
            raise Unavailable(f"AOTAutograd failed: {self._package.failure}")
        with (
            self._package.settings.applied(),
            for_showing(self._backward),
            contextlib.nullcontext()
            if self._has_device
            else absent_device.standing_in_for(self._target),
        ):
            return (
                self._compile_dynamo_graph() if self._from_dynamo else self._compile_aten_graphs()
            )

    def _compile_dynamo_graph(self) -> Any:
        package, device = self._package, self._device
        assert package.dynamo is not None
        with _fake_tracing() as mode, contextlib.ExitStack() as stack:
            place = self._place if self._has_device else lambda _: _CPU
            module, inputs = serialize.loads(package.dynamo, mode, place)
            _mark_as_dynamos(module)
            if self._has_device:
                return self.compile(module, inputs)
            # Autograd can't run on fake tensors of an absent device, so it traces on the CPU.
            stack.enter_context(attention.of(self._target))
            self._notes += retarget.autocast(module, package.settings, device, stack)
            stack.enter_context(retarget.disguises())
            return self.compile(module, inputs, decompositions=retarget.decompositions(device))

    def _compile_aten_graphs(self) -> Any:
        package, function = self._package, None
        if not self._traced_there:
            self._notes.append((caveats.decomposed_elsewhere(package), ()))
        for graph in package.aten if self._traced_there else package.aten_elsewhere or package.aten:
            with _fake_tracing() as mode, operators.defined(graph.operators):
                module, inputs = serialize.loads(graph.data, mode, self._place)
                with torch.no_grad(), hooks._DisableAutocast():
                    function = self.compile_aten(module, inputs, **graph.options)
        return function

    def _place(self, traced: Any) -> Any:
        """Choose a tensor's device. A GPU's graph may keep some tensors on the host."""
        if self._has_device:
            return placement(self._package, self._target) or traced
        return self._device if self._traced_there and traced.type == self._device.type else _CPU

    def compile_aten(self, module: Any, inputs: list[Any], **options: Any) -> Any:
        is_backward = options.get("is_backward", False)
        if is_backward and not self._backward:
            return never_run()
        provenance.inherit(module)
        failure = caveats.obstacle(module, self._target)
        if self._device.type != "cpu" and not (self._is_exact or self._has_device or failure):
            inputs = retarget.move(module, inputs, self._device)
            self.on_step("retarget", module)
        result = self.read_aten(module, is_backward)
        result.notes = [*self._notes, *caveats.of_graph(module, self._target, self._is_exact)]
        result.failure = failure
        result.missing += hooks.HEADERS.findings()
        try:
            return never_run() if failure else self.write_code(module, inputs, options, result)
        except _Written as written:
            if self._load and not result.failure:
                return self._load(result, written.args[0])
        except Exception as error:  # the ATen stage is still worth showing
            cause = getattr(error, "inner_exception", error)
            result.failure = f"Inductor failed: {first_line(cause)}", ()
        return never_run()

    def code_written(self, graph: Any, wrapper: str, found: Launches, result: Generated) -> None:
        super().code_written(graph, wrapper, found, result)
        raise _Written(Lowered(graph.module, absent_device.constants(graph), found.steps))


@contextlib.contextmanager
def _fake_tracing() -> Iterator[Any]:
    mode = hooks.FakeTensorMode(
        shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True
    )
    with hooks.tracing(hooks.TracingContext(mode)):
        yield mode


def _mark_as_dynamos(module: Any) -> None:
    """The partitioner saves parameters for free, but only if it can tell which inputs they are."""
    inference.as_no_grad(module)
    module.meta["dynamo_compile_id"] = None
    module._param_name_to_source = {}
    for node in module.graph.find_nodes(op="placeholder"):
        node._dynamo_source = hooks.LocalSource(node.name)
