"""In the helper: runs torch.compile's back end on fake tensors, up to the generated source."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelext.backends.torch.helper import absent_device, attention, caveats, retarget
from kernelext.backends.torch.inductor import (
    inference,
    listing,
    loop_ir,
    operators,
    provenance,
    serialize,
)
from kernelext.backends.torch.inductor.kernel_graph import KernelGraph
from kernelext.backends.torch.inductor.launches import Step, recording
from kernelext.backends.torch.inductor.package import Package, never_run
from kernelext.backends.torch.inductor.recipe import Generated, Note
from kernelext.backends.torch.inductor.settings import Settings, for_showing
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

_CPU = torch.device("cpu")


class Lowered(NamedTuple):
    """What it takes to run a wrapper, and to tell what each of its launches should give."""

    module: Any  # after Inductor's passes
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
    return build(package, target, backward)[0]


def placement(package: Package, target: Target) -> Any:
    """Where tensors go on a real device. None if they stay where they were traced."""
    return None if package.traced_on == target.device_type else absent_device.device(target)


def build(
    package: Package,
    target: Target,
    backward: bool,
    load: Callable[[Generated, Lowered], Any] | None = None,
) -> tuple[list[Generated], Any]:
    """With `load`, which makes a wrapper callable, the second result runs the graph."""
    device = absent_device.device(target)
    real = bool(load) and target.attached  # this process has the device, so it needn't pretend
    native = package.traced_on == device.type
    results: list[Generated] = []
    positions: dict[str, int] = {}
    notes: list[Note] = []

    function = None

    def place(traced: Any) -> Any:
        """A GPU's graph may keep some tensors on the host."""
        if real:
            return placement(package, target) or traced
        return device if native and traced.type == device.type else _CPU

    def inner(module: Any, inputs: list[Any], **options: Any) -> Any:
        is_backward = options.get("is_backward", False)
        placeholders = module.graph.find_nodes(op="placeholder")
        # AOTAutograd keeps Dynamo's inputs in order, unless it merges or unpacks some.
        if not is_backward and len(placeholders) == package.input_count:
            positions.update(listing.positions(placeholders))
        if backward or not is_backward:
            provenance.inherit(module)
            failure = caveats.obstacle(module, target)
            if device.type != "cpu" and (from_dynamo or not native) and not (failure or real):
                inputs = retarget.move(module, inputs, device)
            provenance.inherit(module)
            result = Generated(is_backward, {"aten": listing.read(module, positions, is_backward)})
            result.notes = [
                *notes,
                *caveats.of_graph(module, target, exact=not from_dynamo and native),
            ]
            results.append(result)
            result.failure = failure
            if not failure:
                code = _write_code(module, inputs, options, KernelGraph(positions), result)
                if load and code:
                    return load(result, code) if isinstance(code, Lowered) else code
        return never_run()

    from_dynamo = package.dynamo is not None and (bool(load) or not (native and package.aten))
    if package.failure and not from_dynamo:
        raise Unavailable(f"AOTAutograd failed: {package.failure}")
    with (
        package.settings.applied(),
        for_showing(backward),
        provenance.tracking(),
        contextlib.nullcontext() if real else absent_device.to_have(target),
    ):
        if package.dynamo and real:
            with _fake_tracing() as mode:
                module, inputs = serialize.loads(package.dynamo, mode, place)
                _as_from_dynamo(module)
                return results, compile_fx.compile_fx(module, inputs, inner_compile=inner)
        if package.dynamo and from_dynamo:
            # Autograd can't run on fake tensors of an absent device, so this part is on the CPU.
            with _fake_tracing() as mode, attention.of(target), contextlib.ExitStack() as stack:
                module, inputs = serialize.loads(package.dynamo, mode, lambda _: _CPU)
                _as_from_dynamo(module)
                notes += retarget.autocast(module, package.settings, device, stack)
                stack.enter_context(retarget.disguises())
                table = retarget.decompositions(device)
                function = compile_fx.compile_fx(
                    module, inputs, inner_compile=inner, decompositions=table
                )
            return results, function
        if not native:
            notes.append((caveats.decomposed_elsewhere(package), ()))
        for graph in package.aten if native else package.aten_elsewhere or package.aten:
            with _fake_tracing() as mode, operators.defined(graph.operators):
                module, inputs = serialize.loads(graph.data, mode, place)
                with torch.no_grad(), torch._C._DisableAutocast():
                    function = inner(module, inputs, **graph.options)
    return results, function


@contextlib.contextmanager
def _fake_tracing() -> Any:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield mode


def _as_from_dynamo(module: Any) -> None:
    """The partitioner saves parameters for free, if it can tell which inputs they are."""
    inference.as_no_grad(module)
    module.meta["dynamo_compile_id"] = None
    module._param_name_to_source = {}
    for node in module.graph.find_nodes(op="placeholder"):
        node._dynamo_source = torch._dynamo.source.LocalSource(node.name)


def _write_code(
    module: Any, inputs: list[Any], options: dict[str, Any], buffers: KernelGraph, result: Generated
) -> Any:
    """A Lowered, or the function itself if it computes nothing, or None if Inductor fails."""

    def write(graph: Any) -> None:
        with loop_ir.reading() as loops, recording(result.backward, buffers) as launches:
            wrapper = graph.codegen()[0].value
        result.stages["inductor"] = loops.stage()
        result.stages["wrapper"], result.kernels = launches.locate(wrapper)
        result.stages["kernels"] = buffers.stage(graph.get_output_names())
        raise _Written(Lowered(graph.module, absent_device.constants(graph), launches.steps))

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", write):
            function = compile_fx.compile_fx_inner(module, inputs, **options)
    except _Written as written:
        return written.args[0]
    except Exception as error:  # the ATen stage stands without it
        result.failure = (
            f"Inductor failed: {first_line(getattr(error, 'inner_exception', error))}",
            (),
        )
        return None
    result.stages |= dict.fromkeys(("inductor", "wrapper", "kernels"), loop_ir.NOTHING)
    return function
