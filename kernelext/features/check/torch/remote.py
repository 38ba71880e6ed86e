"""This module runs a graph that only the notebook can trace, with its kernels in the helper."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor.package import AtenGraph, Package, to_aten
from kernelext.backends.torch.on_target.inductor import without_running
from kernelext.backends.torch.on_target.target import device as device_of
from kernelext.features.check.torch.tensors import Packed, pack

Execute = Callable[[AtenGraph, list[Any]], list[Any]]


class Drivers:
    """These are AOTAutograd's functions for a graph, which hand each ATen graph to `execute`."""

    def __init__(self, module: Any, examples: list[Any], package: Package) -> None:
        """This must be called from a Dynamo back end."""
        self._execute: list[Execute] = []
        target = package.traced_for
        is_absent = target.card and not target.attached
        with without_running(target, device_of(target)) if is_absent else contextlib.nullcontext():
            self._function = to_aten(module, examples, self._call)[1]

    @contextlib.contextmanager
    def using(self, execute: Execute) -> Iterator[Callable[..., Any]]:
        self._execute.append(execute)
        try:
            yield self._function
        finally:
            self._execute.pop()

    def _call(self, graph: AtenGraph, arguments: list[Any]) -> list[Any]:
        return self._execute[-1](graph, arguments)


def send(values: Any) -> tuple[Packed, Any]:
    """Pack the tensors inside any containers for another process. `receive` unpacks them."""
    leaves, structure = hooks.tree_flatten(values)
    return pack(leaves), hooks.tree_unflatten(range(len(leaves)), structure)


def receive(sent: tuple[Packed, Any], device: Any = None) -> Any:
    return hooks.tree_map(sent[0].unpack(device).__getitem__, sent[1])


def called(function: Callable[..., Any], sent: tuple[Packed, Any], device: Any = None) -> Any:
    """Answer `call` in the other process, with the results and the arguments that changed."""
    leaves = sent[0].unpack(device)
    args, kwargs = hooks.tree_map(leaves.__getitem__, sent[1])
    with torch.no_grad():
        result = function(*args, **kwargs)
    return send((result, {at: leaves[at] for at in sent[0].changed(leaves)}))


def call(far_end: Callable[[Any], Any], device: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in another process. Results come to `device`, or if None to their own."""
    result, changed = receive(far_end(send((args, kwargs))), device)
    leaves = hooks.tree_leaves((args, kwargs))
    for at, value in changed.items():
        # Whole storages, as a tensor may be expanded. Through `data`, as kernels bump no version.
        leaves[at].data.untyped_storage().copy_(value.untyped_storage())
    return result


def operator(name: str, sent: tuple[Packed, Any]) -> Any:
    """Run one of the user's own operators in the notebook, when the helper process asks for it."""
    return called(hooks.lookup_op(name), sent)
