"""This module runs in the helper process, and asks Inductor about one operator or one call."""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.helper.generate import generate
from kernelext.backends.torch.inductor import serialize, tags
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.inductor.settings import Settings
from kernelext.backends.torch.parts import Generated
from kernelext.features.op import source
from kernelext.features.op.torch import registry
from kernelext.features.op.torch.sample import Sample, Tensor
from kernelext.model.op import Handling
from kernelext.support import progress
from kernelext.targets.table import Target

_LOWERINGS = hooks.lowerings  # read at once, because importing Inductor defines more operators
_CALLS_ATEN = "the wrapper calls its own kernel, and nothing fuses with it."


def handling(operator: str) -> Handling:
    if not (op := registry.overloads(operator.rpartition(".")[0]).get(operator)):
        return registry.NO_LOWERING  # it's from a library that Inductor doesn't import
    decomposed, lowered = hooks.select_decomp_table().get(op), _LOWERINGS.get(op)
    may_decline = any("NotImplemented" in f.__code__.co_names for f in source.functions(decomposed))
    rule = source.source(decomposed or registry.composite_rule(op), registry.is_own)
    if (decomposed and not may_decline) or (not decomposed and registry.is_composite(op)):
        who = "Inductor decomposes it" if decomposed else "It's composite, so it is decomposed"
        return Handling("decomposed", f"{who} into other operators before lowering.", rule)
    if not decomposed and (functional := _functional(op)):
        message = f"It writes to its argument, so AOTAutograd replaces it with {functional}."
        return Handling("decomposed", message)
    first = " Some calls are decomposed first." * may_decline
    if not lowered:
        return Handling("fallback", f"Inductor has no lowering, so {_CALLS_ATEN}{first}", rule)
    if registry.is_fallback(lowered):
        return Handling("fallback", f"Inductor falls back: {_CALLS_ATEN}{first}", rule)
    text = "\n\n".join(filter(None, [source.source(lowered, _is_own), rule]))
    return Handling("lowered", f"Inductor has a lowering for it.{first}", text)


def _is_own(function: Any) -> bool:
    return not function.__qualname__.startswith("fallback_handler")


def _functional(op: Any) -> Any:
    """Return the overload that an in-place operator becomes, or None if it isn't in place."""
    name = str(op.overloadpacket)
    if not op._schema.is_mutable or not name.endswith("_") or name == "aten.copy_":
        return None
    return registry.overloads(name[:-1]).get(f"{name[:-1]}.{op._overloadname}")


def code(sample: Sample, target: Target) -> Generated:
    progress.step(f"Generating code with Inductor for {target.name}")
    graph = torch.fx.Graph()
    inputs: dict[Any, Any] = {}

    def placeholder(name: str, tensor: Tensor) -> Any:
        node = graph.placeholder(f"{name}_" if name == "input" else name)
        stride = tensor.stride or tensor.make("meta").stride()
        layout = tensor.shape, stride, 0, tensor.dtype
        inputs[node] = serialize.Described(*layout, torch.device("cpu"), False, True, False)
        return node

    args, kwargs = sample.arguments(placeholder)
    if any(argument.name == "device" for argument in sample.op._schema.arguments) and not inputs:
        kwargs = {"device": torch.device("cpu"), **kwargs}  # so that it moves to the target
    call = graph.call_function(sample.op, tuple(args), kwargs)
    outputs = _flattened(sample, call)
    for node in dict.fromkeys((call, *outputs)):
        tags.assign(node, [0])
    graph.output(outputs)
    data = serialize.dumps(torch.fx.GraphModule({}, graph), inputs)
    return generate(Package(Settings.now(), dynamo=data), target, False)[0]


def _flattened(sample: Sample, call: Any) -> tuple[Any, ...]:
    """Take each value out of a call's tuple or list, because a graph returns single values."""
    returns = sample.op._schema.returns
    if not any("List" in str(value.type) for value in returns):
        structure: Any = [None] * len(returns) if len(returns) != 1 else None
    else:
        structure = sample.run("meta")

    def leaves(node: Any, value: Any) -> Iterator[Any]:
        if not isinstance(value, list | tuple):
            yield node
            return
        for at, each in enumerate(value):
            yield from leaves(node.graph.call_function(getitem, (node, at)), each)

    return tuple(leaves(call, structure))
