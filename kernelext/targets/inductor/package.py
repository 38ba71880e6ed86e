"""Packs a Dynamo graph with all that the helper needs to compile it as torch.compile would."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.errors import first_line
from kernelext.targets.inductor import operators, wire
from kernelext.targets.inductor.settings import Settings, for_showing


@dataclass(frozen=True)
class AtenGraph:
    data: bytes
    options: dict[str, Any]  # what `compile_fx` passed on to Inductor with it
    operators: dict[str, operators.Operator]


@dataclass(frozen=True)
class Package:
    """Dynamo's graph if another process can load it. If not, the ATen graphs made from it here."""

    settings: Settings
    symbolic: bool
    dynamo: bytes | None = None
    aten: list[AtenGraph] = field(default_factory=list)
    failure: str | None = None


def package(module: Any, inputs: list[Any]) -> Package:
    """Call it from a Dynamo back end."""
    settings = Settings.now()
    symbolic = any(isinstance(value, torch.SymInt) for value in inputs)
    try:
        _require_plain(module, inputs)
        return Package(
            settings, symbolic, dynamo=wire.dumps(module, wire.all_inputs(module, inputs))
        )
    except wire.NotPortable:
        pass  # custom operators, their derivatives and tensor subclasses are known only here
    try:
        return Package(settings, symbolic, aten=_to_aten(module, inputs))
    except Exception as error:  # the FX stage stands without it, and later stages say why not
        return Package(settings, symbolic, failure=first_line(error))


def _require_plain(module: Any, inputs: list[Any]) -> None:
    if any(isinstance(child, torch.fx.GraphModule) for child in module.children()):
        raise wire.NotPortable("a higher-order operator")
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and wire.describe(x) and x.numel()]
    shared = len({tensor.untyped_storage()._cdata for tensor in tensors}) < len(tensors)
    if shared and any(
        value._version
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("example_value"), torch.Tensor)
        and not value.is_inference()
    ):
        raise wire.NotPortable("inputs that alias each other and may be written to")


def _to_aten(module: Any, inputs: list[Any]) -> list[AtenGraph]:
    from torch._inductor.compile_fx import compile_fx

    graphs = []

    def keep(aten: Any, fakes: list[Any], **options: Any) -> Any:
        plain = {
            k: options[k]
            for k in ("is_backward", "is_inference", "static_input_idxs")
            if k in options
        }
        placeholders = aten.graph.find_nodes(op="placeholder")
        data = wire.dumps(aten, dict(zip(placeholders, fakes, strict=True)), any_operator=True)
        graphs.append(AtenGraph(data, plain, operators.described(aten)))
        return never_run()

    # Inductor's passes edit the graph, and Dynamo is about to run it.
    state = [*module.parameters(), *module.buffers()]
    duplicate = copy.deepcopy(module, {id(tensor): tensor for tensor in state})
    for ours, theirs in zip(duplicate.graph.nodes, module.graph.nodes, strict=True):
        if hasattr(theirs, "_dynamo_source"):
            ours._dynamo_source = theirs._dynamo_source
    with for_showing(backward=True):
        compile_fx(duplicate, inputs, inner_compile=keep)
    return graphs


def never_run() -> Any:
    """What AOTAutograd gets in place of compiled code."""

    def call(arguments: list[Any]) -> None:
        raise AssertionError("this graph was compiled only to be shown")

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
