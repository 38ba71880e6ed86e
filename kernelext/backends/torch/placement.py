"""This module lends a cell copies of its tensors on another device, and writes changes back."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from kernelext.backends.torch.on_target import held
from kernelext.backends.torch.state import version
from kernelext.cell.reach import Reach
from kernelext.cell.request import is_within
from kernelext.support.errors import UsageError


@dataclass(frozen=True)
class _Loan:
    label: str
    original: Any
    copy: Any
    grad: Any  # the original's
    version: int | None


class Placement:
    def __init__(self, reach: Reach, device: Any) -> None:
        self._reach = reach
        self._loans: dict[int, _Loan] = {}
        self._renamed = renamings(reach, device)
        self._capturable = {
            id(group): group.get("capturable")
            for optimizer in _optimizers(reach)
            for group in optimizer.param_groups
        }
        kept = on_host(reach)
        found = (each for key, each in reach.arrays["torch"].items() if key not in kept)
        for label, tensor in (each for each in found if not _is_on(each.value, device)):
            check(label, tensor, device)
            grad = tensor.grad if tensor.is_leaf else None
            copy = _copy(tensor, device)
            self._loans[id(tensor)] = _Loan(label, tensor, copy, grad, version(copy))
        for loan in self._loans.values():
            if id(loan.grad) in self._loans:
                loan.copy.grad = self._loans[id(loan.grad)].copy

    def __bool__(self) -> bool:
        return bool(self._loans or self._renamed)

    def lend(self) -> None:
        self._reach.replace({key: loan.copy for key, loan in self._loans.items()})
        for holder, key, _, name in self._renamed:
            self._reach.put(holder, key, name)

    def changes(self) -> list[tuple[_Loan, Any]]:
        """Return the tensors that the cell wrote to, with their new values. This writes nothing."""
        changes = []
        for loan in self._loans.values():
            # Versions don't tell all: neither batch norm's statistics nor `.data` moves them.
            value = loan.copy.detach().to(loan.original.device)
            if version(loan.copy) != loan.version or not _same(value, loan.original):
                changes.append((loan, value))
        for loan, _ in changes:
            for other in self._loans.values():
                if other is not loan and _overlap(loan.original, other.original):
                    raise UsageError(
                        f"The cell writes to `{loan.label}`, which shares memory with "
                        f"`{other.label}`, and their copies on another device can't. "
                        "Nothing was changed. Move them there first, or clone one."
                    )
        return changes

    def give_back(self, changes: list[tuple[_Loan, Any]], after: Reach) -> None:
        originals = {id(loan.copy): loan.original for loan in self._loans.values()}
        with torch.no_grad():
            for loan, value in changes:
                if (value.shape, value.dtype) == (loan.original.shape, loan.original.dtype):
                    with torch.inference_mode(loan.original.is_inference()):
                        loan.original.detach().copy_(value)
                else:
                    loan.original.data = value
            for loan in self._loans.values():
                if loan.original.is_leaf and loan.copy.is_leaf:
                    _return_gradient(loan, originals)
        after.replace(originals)
        for holder, key, before, name in self._renamed:
            if any(k == key and value is name for k, value in holder.items()):
                holder.put(key, before)
        for optimizer in _optimizers(after):
            _move_state_back(optimizer, set(self._loans))
            for group in optimizer.param_groups:
                # Older torch.compile sets this on a GPU and leaves it. A CPU step then refuses.
                if group.get("capturable") and any(id(p) in self._loans for p in group["params"]):
                    default = optimizer.defaults.get("capturable", False)
                    group["capturable"] = self._capturable.get(id(group), default)


def on_host(reach: Reach) -> set[int]:
    """Return the ids of the tensors that a running cell keeps on the host."""
    kept, tensors = held.on_host(reach), reach.arrays["torch"]
    loader = torch.utils.data.DataLoader
    kinds = (type(value) for _, value in reach.objects.values())
    has_loader = "DataLoader" in reach.mentions or any(issubclass(k, loader) for k in kinds)
    if has_loader:
        return kept
    # Nothing else would move the items of a dataset that the cell indexes by itself.
    dataset = torch.utils.data.Dataset
    labels = [label for label, value in reach.objects.values() if issubclass(type(value), dataset)]
    return {key for key in kept if not any(is_within(tensors[key].label, at) for at in labels)}


def renamings(reach: Reach, device: Any) -> list[tuple[Any, Any, Any, Any]]:
    """List each variable such as `device = "cpu"` by holder, key, value and value for the run."""
    return [
        (holder, key, value, device.type if isinstance(value, str) else torch.device(device))
        for holder, key, value in held.device_variables(reach)
        if str(value) not in ("meta", device.type, str(device))
    ]


def _optimizers(reach: Reach) -> list[Any]:
    values = (value for _, value in reach.objects.values())
    return [value for value in values if issubclass(type(value), torch.optim.Optimizer)]


def _is_on(tensor: Any, device: Any) -> bool:
    return (tensor.device.type, tensor.device.index or 0) == (device.type, device.index or 0)


def check(label: str, tensor: Any, device: Any) -> None:
    if tensor.is_meta:
        raise UsageError(f"`{label}` is a meta tensor, with no values to run on.")
    if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        raise UsageError(f"`{label}` is {tensor.dtype}, and Metal has no float64.")
    if device.type == "lazy" and tensor.layout != torch.strided:
        raise UsageError(f"`{label}` is sparse, and the lazy device has no sparse tensors.")


def _copy(tensor: Any, device: Any) -> Any:
    if not tensor.is_leaf:
        with torch.enable_grad():
            return tensor.to(device)  # gradients flow back through the move
    # A leaf again, so that it has its own .grad and an optimizer can step it.
    copy = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _same(a: Any, b: Any) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.layout != torch.strided:
        return True  # only its version counter can tell
    return bool(torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())  # NaN is itself


def _overlap(a: Any, b: Any) -> bool:
    def span(tensor: Any) -> range:
        last = sum((tensor.size(axis) - 1) * tensor.stride(axis) for axis in range(tensor.dim()))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())

    plain = all(t.layout == torch.strided and t.numel() and t.device.type != "lazy" for t in (a, b))
    if not plain or a.untyped_storage()._cdata != b.untyped_storage()._cdata:
        return False
    return span(a).start < span(b).stop and span(b).start < span(a).stop


def _return_gradient(loan: _Loan, originals: dict[int, Any]) -> None:
    original, grad = loan.original, loan.copy.grad
    if id(grad) in originals:
        original.grad = originals[id(grad)]
    elif grad is not None or loan.grad is not None:
        # What reached the original directly, through a result of an earlier cell, stays.
        direct = original.grad if loan.grad is None else None
        grad = grad if grad is None else grad.to(original.device)
        original.grad = grad if direct is None else direct + grad
    original.requires_grad_(loan.copy.requires_grad)
    if not original.requires_grad:
        return
    loan.copy.grad = None
    reference = weakref.ref(original)

    def forward(copy: Any) -> None:
        """Pass a gradient on to the original, since a later `backward()` ends at the copy."""
        if (tensor := reference()) is not None:
            grad = copy.grad.to(tensor.device)
            tensor.grad = grad if tensor.grad is None else tensor.grad.add_(grad)
        copy.grad = None

    loan.copy.register_post_accumulate_grad_hook(forward)


def _move_state_back(optimizer: Any, lent: set[int]) -> None:
    """Move an optimizer's new state beside its parameter, or the next plain step would fail."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if id(parameter) in lent else ():
            if isinstance(value, torch.Tensor) and value.device != parameter.device:
                state[key] = value.to("cpu" if key == "step" else parameter.device)
