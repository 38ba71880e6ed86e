"""In the helper: runs torch.compile's back end on fake tensors, up to the generated source."""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelext.errors import first_line
from kernelext.targets.inductor import listing, loop_ir, operators, provenance, wire
from kernelext.targets.inductor.launches import recording
from kernelext.targets.inductor.package import Package, never_run
from kernelext.targets.inductor.recipe import Generated
from kernelext.targets.inductor.settings import Settings, for_showing
from kernelext.targets.table import TARGETS, Target


class _Written(BaseException):
    """The source is written. Compiling it is most of a torch.compile, and isn't needed."""


def warm() -> None:
    """Inductor imports much and traces its patterns on first use, so give it a first use."""
    module = torch.fx.symbolic_trace(lambda x: (x.sum(),))
    graph = wire.dumps(module, wire.all_inputs(module, [torch.ones(2)]))
    generate(Package(Settings.now(), False, graph), TARGETS["cpu"], False)


def generate(package: Package, target: Target, backward: bool) -> list[Generated]:
    device = torch.device("cpu")
    results: list[Generated] = []
    positions: dict[str, int] = {}

    def inner(module: Any, inputs: list[Any], **options: Any) -> Any:
        is_backward = options.get("is_backward", False)
        if not is_backward and package.dynamo:
            positions.update(listing.positions(module.graph.find_nodes(op="placeholder")))
        if backward or not is_backward:
            provenance.inherit(module)
            result = Generated(is_backward, {"aten": listing.read(module, positions)})
            results.append(result)
            _write_code(module, inputs, options, result)
        return never_run()

    with package.settings.applied(), for_showing(backward), provenance.tracking():
        if package.dynamo:
            with _fake_tracing() as mode:
                module, inputs = wire.loads(package.dynamo, mode, lambda _: device)
                _as_from_dynamo(module)
                compile_fx.compile_fx(module, inputs, inner_compile=inner)
        for graph in package.aten:
            with _fake_tracing() as mode, operators.defined(graph.operators, device):
                module, inputs = wire.loads(graph.data, mode, lambda _: device)
                with torch.no_grad(), torch._C._DisableAutocast():
                    inner(module, inputs, **graph.options)
    return results


@contextlib.contextmanager
def _fake_tracing() -> Any:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield mode


def _as_from_dynamo(module: Any) -> None:
    """The partitioner saves parameters for free, if it can tell which inputs they are."""
    module.meta["dynamo_compile_id"] = None
    module._param_name_to_source = {}
    for node in module.graph.find_nodes(op="placeholder"):
        node._dynamo_source = torch._dynamo.source.LocalSource(node.name)


def _write_code(module: Any, inputs: list[Any], options: dict[str, Any], result: Generated) -> None:
    def write(graph: Any) -> None:
        with loop_ir.reading() as loops, recording(result.backward) as launches:
            wrapper = graph.codegen()[0].value
        result.stages["inductor"] = loops.stage()
        result.stages["wrapper"], result.kernels = launches.locate(wrapper)
        raise _Written

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", write):
            compile_fx.compile_fx_inner(module, inputs, **options)
    except _Written:
        return
    except Exception as error:  # the ATen stage stands without it
        result.failure = first_line(getattr(error, "inner_exception", error))
    else:  # there was nothing to compute, and Inductor said so before writing anything
        result.stages |= dict.fromkeys(("inductor", "wrapper"), loop_ir.NOTHING)
