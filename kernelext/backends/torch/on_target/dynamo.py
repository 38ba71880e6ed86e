"""This module places the tensors in Dynamo's graphs as `dispatch.py` places those of eager code."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.calls import MIXED_DEVICES
from kernelext.backends.torch.on_target.dispatch import EXPORTED, Dispatch
from kernelext.backends.torch.on_target.runtime import GPUS
from kernelext.support.users_code import is_users


@contextlib.contextmanager
def placing(cells: Dispatch, on_mixed: Callable[[Any], None]) -> Iterator[None]:
    """`cells` is the mode of the cell's eager code. `on_mixed` is given a node that would raise."""

    def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo turns all modes off, and yet computes with real inputs, as in an optimizer's setup.
        with Dispatch(cells.device, cells.is_real).active():
            return original(*args, **kwargs)

    wrappers = {
        "ConvertFrameAssert.__call__": trace,
        "run_node": functools.partial(_run_node, cells, on_mixed),
    }
    with hooks.PLACING.wrapping(wrappers):
        yield


def _run_node(
    cells: Dispatch,
    on_mixed: Callable[[Any], None],
    run: Any,
    graph: Any,
    node: Any,
    args: Any,
    kwargs: Any,
    module: Any,
) -> Any:
    """Edit a new node's devices, and then run it on fake tensors as Dynamo would."""
    device = cells.device
    if node.op == "call_method" and node.target == "cuda" and (device.type != "cuda" or args[1:]):
        node.target, node.args, node.kwargs = "to", (node.args[0], device), {}
        args, kwargs = (args[0], device), {}
    is_made_here = is_users(graph.current_tx.f_code.co_filename) and cells.takes_users
    if is_made_here and _is_factory(node) and kwargs.get("device") is None:
        node.kwargs, kwargs = {**node.kwargs, "device": device}, {**kwargs, "device": device}
    # A graph that was exported on the CPU has that device written into it.
    is_exported = graph.current_tx.f_code.co_filename.startswith(EXPORTED)
    if _is_elsewhere(named := kwargs.get("device"), device) or (is_exported and named):
        node.kwargs, kwargs = {**node.kwargs, "device": device}, {**kwargs, "device": device}
    if node.target == "to" and args[1:] and _is_elsewhere(args[1], device):
        node.update_arg(1, device)
        args = (args[0], device, *args[2:])
    try:
        return run(graph, node, args, kwargs, module)
    except RuntimeError as error:
        is_in_place = str(getattr(node.target, "__name__", node.target)).endswith("_")
        if is_in_place or not MIXED_DEVICES.search(str(error)):
            raise
    on_mixed(node)
    for source in node.all_input_nodes:
        value = source.meta.get("example_value")
        if torch.is_tensor(value) and value.device != device:
            with node.graph.inserting_before(node):
                moved = node.graph.call_method("to", (source, device))
            moved.meta = {**node.meta, "example_value": value.to(device)}
            node.replace_input_with(source, moved)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["example_value"])
    return run(graph, node, args, kwargs, module)


def _is_factory(node: Any) -> bool:
    is_listed = node.op == "call_function" and node.target in hooks._device_constructors()
    return is_listed and node.kwargs.get("generator") is None


def _is_elsewhere(named: Any, device: Any) -> bool:
    """Say whether this names a device that stands for the target, and isn't the target's name."""
    if not isinstance(named, str | torch.device) and type(named) is not int:
        return False
    named = torch.device("cuda", named) if type(named) is int else torch.device(named)
    is_same = named.type == device.type and named.index in (None, device.index)
    return named.type in (*GPUS, "meta") and not is_same
