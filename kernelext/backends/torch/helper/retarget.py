"""This module turns a graph that was traced on the CPU into the one that the target would get."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import tags
from kernelext.backends.torch.inductor.settings import Settings

_CPU = torch.device("cpu")
_AUTOCAST = "Autocast follows the CPU's lists of operators here. A GPU's differ for some."


class _Disguise(TorchFunctionMode):
    """Under this mode Python sees the target's device on every tensor, and C++ sees the CPU."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in ("is_cpu", "is_cuda", "is_mps"):
            return attribute == f"is_{self.device.type}"
        args, kwargs = hooks.tree_map_only(torch.device, lambda _: _CPU, (args, kwargs or {}))
        return self.device if attribute == "device" else func(*args, **kwargs)


def disguises() -> contextlib.AbstractContextManager[Any]:
    """Make a fake tensor's `.device` follow the mode above, which it wouldn't ask by itself."""
    honest = hooks.FakeTensor.device.fget

    def device(tensor: Any) -> Any:
        mode = hooks._get_current_function_mode()
        return mode.device if isinstance(mode, _Disguise) else honest(tensor)

    return hooks.ABSENT_DEVICE.replacing({"FakeTensor.device": property(device)})


def decompositions(device: Any) -> dict[Any, Callable[..., Any]]:
    """Return Inductor's decompositions, made to see the target. Some differ for the CPU."""

    def disguised(function: Callable[..., Any]) -> Callable[..., Any]:
        if "kernel" in getattr(function, "keywords", {}):  # C++'s own, which the mode would loop on
            return function

        @functools.wraps(function)
        def decompose(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = hooks.tree_map_only(torch.device, lambda _: device, (args, kwargs))
            with _Disguise(device):
                return function(*args, **kwargs)

        return decompose

    table: dict[Any, Callable[..., Any]] = hooks.select_decomp_table()
    return table if device.type == "cpu" else {op: disguised(f) for op, f in table.items()}


def autocast(
    module: Any, settings: Settings, device: Any, stack: contextlib.ExitStack
) -> list[tuple[str, tags.Tags]]:
    """Make the target's autocast regions apply to the CPU tensors that stand in for its own."""
    used = device.type != "cpu" and "cpu" in settings.autocast
    if device.type != "cpu" and device.type in settings.autocast:
        stack.enter_context(torch.autocast("cpu", settings.autocast[device.type]))
        used = True
    for node in tags.operations(module) if device.type != "cpu" else ():
        if node.target is hooks._enter_autocast and node.args[0] in ("cpu", device.type):
            dtype = node.args[1] or torch.get_autocast_dtype(node.args[0])
            node.args = ("cpu", dtype, *node.args[2:])
            used = True
    module.recompile()
    return [(_AUTOCAST, ())] * used


def move(module: Any, inputs: list[Any], device: Any) -> list[Any]:
    """Put an ATen graph on fake tensors of the device, and return its inputs there."""
    mode = hooks.detect_fake_mode(inputs)

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        if not isinstance(value, torch.Tensor):
            return value
        with mode:
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )

    for part in module.modules():
        for node in list(part.graph.nodes):
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
            if node.op == "get_attr" and isinstance(getattr(part, node.target), torch.Tensor):
                _upload(node, device, moved)
                continue
            for key in {"val", "eager_input_vals"} & node.meta.keys():
                node.meta[key] = hooks.tree_map(moved, node.meta[key])
        part.recompile()
    return [moved(value) for value in inputs]


def _upload(constant: Any, device: Any, moved: Callable[[Any], Any]) -> None:
    """Keep a literal such as `torch.tensor([1, 2])` on the host, and add a move to the device."""
    graph = constant.graph
    with graph.inserting_after(constant):
        put = graph.call_function(torch.ops.prims.device_put.default, (constant, device))
    put.meta["val"] = moved(getattr(graph.owning_module, constant.target))
    constant.replace_all_uses_with(put, lambda user: user is not put)
