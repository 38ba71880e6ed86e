"""This module packs tensors as bytes in host memory, keeping their strides and shared memory."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelext.analysis.compare import Array
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import serialize
from kernelext.backends.torch.on_target import stand_ins
from kernelext.support.errors import Unavailable

CPU = torch.device("cpu")
STAND_INS = "stand-ins"  # as a device: each tensor only stands in for one where it came from


class _View(NamedTuple):
    storage: int
    described: serialize.Described
    base: serialize.Described | None  # AOTAutograd writes to aliased inputs through their base


@dataclass(frozen=True)
class Packed:
    storages: list[np.ndarray]
    values: list[Any]  # with a view for each tensor

    def unpack(self, device: Any = CPU) -> list[Any]:
        """Make new copies that need no gradient. With no device, each goes where it came from."""
        copies: dict[int, Any] = {}
        shared: dict[int, Any] = {}

        bases: dict[Any, Any] = {}

        def view(storage: int, like: serialize.Described, base: serialize.Described | None) -> Any:
            if base is None or device is STAND_INS:
                return tensor(storage, like)
            key = storage, base.shape, base.stride, base.offset
            if key not in bases:
                bases[key] = tensor(storage, base)
            if (like.shape, like.stride, like.offset) == key[1:]:
                return bases[key]
            return bases[key].as_strided(like.shape, like.stride, like.offset)

        def tensor(storage: int, like: serialize.Described) -> Any:
            if storage not in copies:
                data = torch.from_numpy(self.storages[storage])
                there = CPU if device is STAND_INS else device or like.device
                copies[storage] = data.to(there, copy=True).untyped_storage()
            real = torch.empty(0, dtype=like.dtype, device=copies[storage].device)
            real.set_(copies[storage], like.offset, like.shape, like.stride)
            stands_in = device is STAND_INS and like.device != CPU
            return stand_ins.of(real, like.device, shared) if stands_in else real

        with hooks._disable_current_modes():  # one of which would read these bytes as float64
            return [view(*value) if isinstance(value, _View) else value for value in self.values]

    @property
    def described(self) -> list[Any]:
        return [value.described if isinstance(value, _View) else value for value in self.values]

    def changed(self, tensors: list[Any]) -> list[int]:
        """Return the positions of those unpacked tensors whose memory has been written to."""
        return [
            at
            for at, (value, tensor) in enumerate(zip(self.values, tensors, strict=True))
            if isinstance(value, _View)
            and not torch.from_numpy(self.storages[value.storage]).equal(_bytes(tensor).cpu())
        ]


def pack(values: Iterable[Any]) -> Packed:
    values, storages = list(values), list[np.ndarray]()
    dense = (v for v in values if torch.is_tensor(v) and v.layout == torch.strided)
    shares = collections.Counter(tensor.untyped_storage()._cdata for tensor in dense)
    # With each tensor, which keeps its storage's address from being used again.
    known: dict[int, tuple[int, Any]] = {}

    def view(tensor: Any) -> _View:
        tensor = tensor.resolve_conj().resolve_neg()
        try:
            described = serialize.describe(tensor)
        except serialize.NotPortable as error:
            raise Unavailable(f"Only plain, dense tensors can be checked, not {error}.") from None
        key = tensor.untyped_storage()._cdata
        if key not in known:
            known[key] = len(storages), tensor
            storages.append(_bytes(tensor).to(CPU, copy=True).numpy())
        base = tensor._base if tensor._is_view() else tensor
        is_shared = shares[key] > 1 and base.dtype == tensor.dtype
        is_shared &= not (base.requires_grad or tensor.requires_grad)
        return _View(known[key][0], described, serialize.describe(base) if is_shared else None)

    return Packed(storages, [view(v) if isinstance(v, torch.Tensor) else v for v in values])


def to_array(value: Any) -> Array:
    with hooks._disable_current_modes():
        return _to_array(
            stand_ins.on_host(value if torch.is_tensor(value) else torch.tensor(value))
        )


def _to_array(tensor: Any) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return Array((tensor.cfloat() if dtype == "complex32" else tensor).numpy(), dtype)


def _bytes(tensor: Any) -> Any:
    with hooks._disable_current_modes():
        storage = stand_ins.on_host(tensor).untyped_storage()
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
