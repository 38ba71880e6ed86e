"""This module keeps an optimizer's objects on the engine, so that its step compiles only once.

Dynamo recognizes an optimizer, its parameters and its state by identity. So the engine keeps those
objects as shells, with no memory, and fills them again for the next run.
"""

import uuid
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.features.engine.packing import Packer
from kernelext.features.engine.parcels import Call, Unpacker
from kernelext.support.caches import Recent

_NOTEBOOK = uuid.uuid4().hex  # It gives two notebooks' optimizers different keys.
_shells: Recent[dict[Hashable, Any]] = Recent(16)


def mark_lasting(packer: Packer, program: Program) -> list[tuple[Hashable, Any]]:
    """Give the packer a key for each part of the cell's optimizers, and return those optimizers."""
    found = Reach.of(program).instances(torch.optim.Optimizer)
    named: list[tuple[Hashable, Any]] = [((_NOTEBOOK, id(each)), each) for each in found]
    for name, optimizer in named:
        packer.lasting |= {id(part): (name, key) for key, part in _parts(optimizer)}
    return named


def _parts(optimizer: Any) -> Iterator[tuple[Hashable, Any]]:
    yield "itself", optimizer
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for at, parameter in enumerate(parameters):
        for key, tensor in (("", parameter), *optimizer.state.get(parameter, {}).items()):
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
            is_plain = is_plain and tensor.layout == torch.strided and not tensor.is_quantized
            if is_plain and tensor.is_leaf and not (tensor.is_meta or tensor.is_inference()):
                yield (at, key, tuple(tensor.shape), str(tensor.dtype)), tensor


def shell_for(packer: Packer, value: Any) -> Call:
    """Return what arrives as the object that stood for this one in the last run, or as None."""
    return Call(_reusable, (packer, packer.lasting.get(id(value))))


def _reusable(arrival: Unpacker, key: tuple[Hashable, Hashable] | None) -> Any:
    shell = _shells.get(key[0], dict).pop(key[1], None) if key else None
    if id(shell) in arrival.reused:  # two optimizers had one parameter, and now don't
        return None
    arrival.reused.add(id(shell))
    return shell


def keep_lasting(named: list[tuple[Hashable, Any]]) -> None:
    """Keep these optimizers' objects for the next run, and free their memory."""
    kept = [(name, dict(_parts(optimizer))) for name, optimizer in named]
    for name, parts in kept:
        for part in parts.values():
            vars(part).clear()
            if isinstance(part, torch.Tensor):
                part.grad = part._backward_hooks = None
                (part._post_accumulate_grad_hooks or {}).clear()
                part.data = torch.empty(0, dtype=part.dtype, device="cpu")
        _shells.forget(name)
        _shells.get(name, parts.copy)
