"""This module packs one of Dynamo's graphs with all that the helper process needs to lower it."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import inference, operators, serialize, signature
from kernelext.backends.torch.inductor.settings import Settings, for_showing
from kernelext.backends.torch.on_target.inductor import without_running
from kernelext.backends.torch.on_target.target import device
from kernelext.backends.torch.sharding import collectives, placements
from kernelext.backends.torch.sharding.groups import Group
from kernelext.support.errors import first_line
from kernelext.targets.table import TARGETS, Target


@dataclass(frozen=True)
class AtenGraph:
    data: bytes
    options: dict[str, Any]  # what `compile_fx` passed on to Inductor with it
    operators: dict[str, operators.Operator]
    places: signature.Places = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)


@dataclass(frozen=True)
class Package:
    """A Package has Dynamo's graph if another process can load it, and else its ATen graphs."""

    settings: Settings
    input_count: int = 0
    symbolic: bool = False
    dynamo: bytes | None = None
    traced_for: Target = TARGETS["cpu"]
    aten: list[AtenGraph] = field(default_factory=list)  # for that target
    failure: str | None = None
    groups: dict[str, Group] = field(default_factory=dict)  # those of its collectives, by name


def package(module: Any, inputs: list[Any], target: Target, is_real: bool) -> Package:
    """Pack a graph. This must be called from a Dynamo back end, as on the target."""
    packed = Package(
        Settings.now(),
        input_count=len(serialize.all_inputs(module, inputs)),
        symbolic=any(isinstance(value, torch.SymInt) for value in inputs),
        traced_for=target,
        groups=collectives.groups_in(module),
    )
    # Custom operators, their derivatives and tensor subclasses are known only here.
    with contextlib.suppress(serialize.NotPortable):
        _require_no_aliased_writes(module, inputs)
        packed = replace(
            packed, dynamo=serialize.dumps(module, serialize.all_inputs(module, inputs))
        )
    # And only here can an attached GPU pick its own attention and padding.
    has_gpu = bool(target.card and target.attached and is_real)
    if packed.dynamo and not has_gpu:
        return packed
    try:
        with contextlib.ExitStack() as stack:
            if target.card and not has_gpu:
                stack.enter_context(without_running(target, device(target)))
            aten = to_aten(module, inputs)[0]
        groups = {name: group for graph in aten for name, group in graph.groups.items()}
        return replace(packed, aten=aten, groups=packed.groups | groups)
    except Exception as error:  # the FX stage stands without it, and later stages say why not
        return replace(packed, failure=first_line(error))


def _require_no_aliased_writes(module: Any, inputs: list[Any]) -> None:
    """Refuse inputs that share memory and are written to, since fake inputs would share none."""
    tensors = [
        x for x in inputs if isinstance(x, torch.Tensor) and serialize.describe(x) and x.numel()
    ]
    if len({tensor.untyped_storage()._cdata for tensor in tensors}) == len(tensors):
        return
    for node in module.graph.find_nodes(op="placeholder"):
        fake = node.meta.get("example_value", node.meta.get("val"))
        if isinstance(fake, torch.Tensor) and (fake.is_inference() or fake._version):
            raise serialize.NotPortable("inputs that alias each other and may be written to")


def to_aten(
    module: Any, inputs: list[Any], execute: Callable[[AtenGraph, list[Any]], Any] | None = None
) -> tuple[list[AtenGraph], Callable[..., Any]]:
    """Return the ATen graphs, and AOTAutograd's function, which hands each of them to `execute`."""

    graphs = []

    def keep(aten: Any, fakes: list[Any], **options: Any) -> Any:
        wanted = ("is_backward", "is_inference", "static_input_idxs")
        plain = {name: options[name] for name in wanted if name in options}
        aten, fakes = placements.without_meshes(aten, fakes, plain)
        placeholders = aten.graph.find_nodes(op="placeholder")
        data = serialize.dumps(aten, dict(zip(placeholders, fakes, strict=True)), any_operator=True)
        described = operators.described(aten), signature.places(aten), collectives.groups_in(aten)
        graphs.append(AtenGraph(data, plain, *described))
        return boxed(functools.partial(execute, graphs[-1])) if execute else never_run()

    # Inductor's passes edit the graph, and Dynamo is about to run it.
    state = [*module.parameters(), *module.buffers()]
    duplicate = copy.deepcopy(module, {id(tensor): tensor for tensor in state})
    for ours, theirs in zip(duplicate.graph.nodes, module.graph.nodes, strict=True):
        if hasattr(theirs, "_dynamo_source"):
            ours._dynamo_source = theirs._dynamo_source
    with for_showing(backward=True):
        return graphs, hooks.compile_fx(inference.as_no_grad(duplicate), inputs, inner_compile=keep)


def boxed(call: Callable[[list[Any]], Any]) -> Any:
    """Tell AOTAutograd that this function takes its arguments as one list."""
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def never_run() -> Any:
    """Return what AOTAutograd gets in place of compiled code, when the code is only to be shown."""

    def call(arguments: list[Any]) -> None:
        raise AssertionError("this graph was compiled only to be shown")

    return boxed(call)
