"""This module decides which tensors require gradients, and spares pending backward passes."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell.reach import Found, Reach
from kernelext.cell.request import Request
from kernelext.support.errors import UsageError

NO_GRADIENT = "--grad has nothing to differentiate: no floating-point output depends on an input."


def tensors_in(outputs: dict[str, Any]) -> dict[int, Found]:
    """Find the tensors among a cell's outputs, by id, however deep they lie."""
    reach = Reach()
    reach.add([Found(label or "result", value) for label, value in outputs.items()])
    return reach.arrays["torch"]


def backward(outputs: dict[str, Any], inputs: list[Any], ones_like: Any = torch.ones_like) -> Any:
    """Return the gradients of the outputs' sum, as `--grad` defines them."""
    ends = [tensor for _, tensor in tensors_in(outputs).values() if tensor.requires_grad]
    if not ends:
        raise UsageError(NO_GRADIENT)
    return torch.autograd.grad(ends, inputs, list(map(ones_like, ends)), allow_unused=True)


@contextlib.contextmanager
def prepared(reach: Reach, request: Request) -> Iterator[dict[int, str]]:
    """Prepare the cell's tensors, and yield their labels by id. Use it inside a snapshot."""
    tensors = list(reach.arrays["torch"].values())
    wanted = differentiated(reach, request) if request.grad else None
    stand_ins = _sharing_a_base([t for _, t in tensors if id(t) not in (wanted or ())])
    for _, tensor in (found for found in tensors if id(found.value) not in stand_ins):
        requires_grad = tensor.requires_grad if wanted is None else id(tensor) in wanted
        if type(tensor) is torch.Tensor and tensor._is_view() and not tensor.requires_grad:
            # Written to with a value that has a gradient, a view could never be a leaf again.
            stand_ins[id(tensor)] = tensor.detach().requires_grad_(requires_grad)
        elif tensor.is_leaf:
            if requires_grad != tensor.requires_grad:
                tensor.requires_grad_(requires_grad)
        elif not requires_grad:
            stand_ins[id(tensor)] = tensor.detach()
        elif tensor.layout == torch.strided:
            # An in-place operation rewrites a tensor's history for good, so it gets an alias.
            with torch.enable_grad():
                stand_ins[id(tensor)] = hooks.unsafe_view(tensor, tensor.shape)
    reach.replace(stand_ins)
    labels = {id(stand_ins.get(id(tensor), tensor)): label for label, tensor in tensors}
    with contextlib.ExitStack() as stack:
        if stand_ins:
            stack.enter_context(_retaining_graphs())
        if any(each.kind != "vmap" for each in request.transforms):
            stack.enter_context(torch.enable_grad())
        yield labels


def _sharing_a_base(tensors: list[Any]) -> dict[int, Any]:
    """Detach views of one tensor together, since AOTAutograd writes to them through their base."""
    families = collections.defaultdict(list)
    for tensor in (each for each in tensors if type(each) is torch.Tensor and not each.is_nested):
        base = tensor._base if tensor._is_view() else tensor
        is_plain = type(base) is torch.Tensor and base.layout == tensor.layout == torch.strided
        if (
            is_plain
            and base.dtype == tensor.dtype
            and not (base.requires_grad or _is_special(tensor))
        ):
            families[id(base)].append((tensor, base))
    stand_ins = {}
    for family in (each for each in families.values() if len(each) > 1):
        whole = family[0][1].detach()
        for tensor, base in family:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            stand_ins[id(tensor)] = whole if tensor is base else whole.as_strided(*layout)
    return stand_ins


def _is_special(view: Any) -> bool:
    return bool(view.requires_grad or view.is_conj() or view.is_neg() or view.is_quantized)


def differentiated(reach: Reach, request: Request) -> set[int]:
    floating = [found for found in reach.arrays["torch"].values() if _is_floating(found)]
    if request.wrt:
        chosen = request.chosen(floating)
    else:
        chosen = [found for found in floating if found.value.requires_grad] or floating
    if not chosen:
        flag = next(each.kind for each in request.transforms if each.kind != "vmap")
        raise UsageError(f"--{flag} needs a floating-point input, and this cell reads none.")
    # A module's buffers, such as running statistics, are state: only their own name selects them.
    modules = (f.value for f in reach.objects.values() if isinstance(f.value, torch.nn.Module))
    buffers = {id(buffer) for module in modules for buffer in module._buffers.values()}
    return {id(t) for label, t in chosen if id(t) not in buffers or label in request.wrt}


def _is_floating(found: Found) -> bool:
    is_gradient = found.label.endswith(".grad")
    return not is_gradient and (found.value.is_floating_point() or found.value.is_complex())


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Keep Dynamo out of a backward pass, as it is on a GPU, where another thread runs it."""

    def run_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)  # Dynamo skips all that our own frames call

    return hooks.RETAINING.wrapping({"_engine_run_backward": run_backward})


def _retaining_graphs() -> contextlib.AbstractContextManager[Any]:
    """Keep `backward()` on a loss from an earlier cell from freeing what that loss has saved."""

    def retaining(run: Any, outputs: Any, gradients: Any, _: bool, *args: Any, **kw: Any) -> Any:
        return run(outputs, gradients, True, *args, **kw)

    return hooks.RETAINING.wrapping({"_engine_run_backward": retaining})
