"""This module copies a cell's tensors to the lazy device."""

from typing import Any

import torch

from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch import hooks, placement
from kernelext.cell.reach import Found


def lazy_copy(found: Found, differentiated: set[int] | None = None, on_host: bool = False) -> Any:
    label, tensor = found
    lazy = torch_devices.device("lazy")
    placement.check(label, tensor, lazy)
    copy = tensor.detach().to(tensor.device if on_host else lazy, copy=True)
    varies = tensor.requires_grad if differentiated is None else id(tensor) in differentiated
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    copy = torch.nn.Parameter(copy, varies) if is_parameter else copy.requires_grad_(varies)
    if copy.device != tensor.device:  # the move is ours, and no part of the cell's graph
        hooks.sync_multi([copy], [])
    return copy
