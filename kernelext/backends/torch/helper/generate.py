"""This module generates a target's code from fake tensors, and stops before that is compiled."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelext.backends.torch import hooks
from kernelext.backends.torch.helper import caveats, retarget, saved_strides, templates
from kernelext.backends.torch.inductor import (
    inference,
    operators,
    provenance,
    serialize,
    signature,
    tags,
)
from kernelext.backends.torch.inductor.launches import Launches, Step
from kernelext.backends.torch.inductor.lowering import Lowering
from kernelext.backends.torch.inductor.package import Package, never_run
from kernelext.backends.torch.inductor.settings import Settings, for_showing
from kernelext.backends.torch.on_target.inductor import constants
from kernelext.backends.torch.on_target.target import compiling_for, device
from kernelext.backends.torch.on_target.values import NoValues
from kernelext.backends.torch.parts import Generated, Note
from kernelext.backends.torch.sharding import alone, groups
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target


class Lowered(NamedTuple):
    """This is what it takes to run a wrapper, and to tell what each of its launches should give."""

    module: Any  # the ATen graph, after Inductor's passes
    constants: dict[str, Any]
    steps: dict[int, Step]


class Stop(BaseException):
    """All that is wanted has been read. Compiling the source would be most of a torch.compile."""


def warm(target: Target) -> None:
    """Inductor imports much and traces its patterns on first use, so give it a first use."""
    module = torch.fx.symbolic_trace(lambda x: (x.sum(),))
    graph = serialize.dumps(module, serialize.all_inputs(module, [torch.ones(2)]))
    # The headers are shared, and this process's temporary folder lies in the notebook's.
    settings, own = Settings.now(), Path(tempfile.gettempdir())
    headers = str(own.parent / Path(settings.headers).relative_to(own))
    generate(Package(dataclasses.replace(settings, headers=headers), dynamo=graph), target, False)


def generate(package: Package, target: Target, backward: bool) -> list[Generated]:
    build = Build(package, target, backward)
    build.run()
    return build.results


def placed(package: Package, target: Target, traced: Any) -> Any:
    """Return a tensor's device on the target. A GPU's graph may keep some tensors on the host."""
    is_moved = traced.type in (package.traced_for.device_type, "meta")
    is_same = target.attached and traced.type == target.device_type  # it may be a second GPU
    return device(target) if is_moved and not is_same else traced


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
        self._has_device = bool(load and target.attached and target.card)  # for this process
        self._place = functools.partial(placed, package, target)
        # The notebook's ATen graphs are exact only for the card that they were traced for.
        self._is_own = package.traced_for == target and bool(package.aten)
        self._from_dynamo = package.dynamo is not None and (bool(load) or not self._is_own)
        self._saved: saved_strides.Strides = {}
        self._notes: list[Note] = []
        self._refusals: list[Note] = []  # of operators that were decomposed on the way to ATen

    def run(self) -> Any:
        package, target = self._package, self._target
        if package.failure and not self._from_dynamo:
            raise Unavailable(f"PyTorch can't lower this to ATen operators. {package.failure}")
        with (
            package.settings.applied(),
            groups.defined(package.groups),
            alone.throughout() if package.groups else contextlib.nullcontext(),
            for_showing(self._backward),
            compiling_for(target, self._has_device, self._refused),
            templates.untimed(target),
            package.settings.modes(),
        ):
            return (
                self._compile_dynamo_graph() if self._from_dynamo else self._compile_aten_graphs()
            )

    def _refused(self, message: str) -> None:
        self._refusals.append((message, tags.being_traced()))

    def _compile_dynamo_graph(self) -> Any:
        assert self._package.dynamo is not None
        with _fake_tracing() as mode:
            module, inputs = serialize.loads(self._package.dynamo, mode, self._place)
            _mark_as_dynamos(module)
            try:
                return self.compile(module, inputs)
            except NoValues as reason:
                raise Unavailable(f"The trace ends early: {reason}.") from reason

    def _compile_aten_graphs(self) -> Any:
        package, function = self._package, None
        self._notes += caveats.decomposed_elsewhere(package, self._target)
        for graph in package.aten:
            with _fake_tracing() as mode, operators.defined(graph.operators):
                module, inputs = serialize.loads(graph.data, mode, self._place)
                module.meta[signature.KEY] = graph.places
                if not package.traced_for.card and self._target.card:
                    retarget.upload_constants(module, device(self._target))
                with torch.no_grad(), hooks._DisableAutocast():
                    function = self.compile_aten(module, inputs, **graph.options)
        return function

    def compile_aten(self, module: Any, inputs: list[Any], **options: Any) -> Any:
        is_backward = options.get("is_backward", False)
        if is_backward and not self._backward:
            return never_run()
        inputs = saved_strides.applied(module, inputs, self._saved) if is_backward else inputs
        provenance.inherit(module)
        failure = caveats.obstacle(module, self._target)
        result = self.read_aten(module, is_backward)
        is_exact = self._target.attached and (self._has_device or self._is_own)
        result.notes = [*self._notes, *caveats.of_graph(module, self._target, is_exact)]
        result.may_pad = self._target.device_type == "cuda" and not is_exact
        result.failure = failure
        result.refusals, self._refusals = self._refusals, []
        result.refusals += caveats.refused_values(module, self._target)
        result.missing += hooks.HEADERS.findings()
        try:
            return never_run() if failure else self.write_code(module, inputs, options, result)
        except Stop as written:
            if self._load and not result.failure:
                return self._load(result, written.args[0])
        except Exception as error:  # the ATen stage is still worth showing
            cause = getattr(error, "inner_exception", error)
            result.failure = f"Inductor failed: {first_line(cause)}", ()
        return never_run()

    def code_written(self, graph: Any, wrapper: str, found: Launches, result: Generated) -> None:
        super().code_written(graph, wrapper, found, result)
        result.refusals += caveats.refused_launches(found, result.kernels, self._target)
        self._saved = saved_strides.of_outputs(graph, result.returned)
        if not result.failure:
            self.located(found, result)
        # A wrapper may be kept for long, and needs none of Inductor's own objects.
        steps = {line: step._replace(fused=None) for line, step in found.steps.items()}
        raise Stop(Lowered(graph.module, constants(graph), steps))

    def located(self, found: Launches, result: Generated) -> None:
        """A subclass can read each launch here, while Inductor's graph is still the current one."""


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
