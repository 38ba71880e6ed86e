"""This module stands in for calls into cuBLAS, cuDNN or MPS while a GPU is emulated."""

from typing import Any

import torch

from kernelext.backends.torch.on_target import on_host
from kernelext.emulators.fault import Fault


def on_cpu(op: Any) -> Any:
    """Return the CPU's form of an operator, which may be one that only a GPU has."""
    if "dropout_p" not in str(getattr(op, "_schema", "")):
        return on_host.form(op)

    def attend(*args: Any, **kwargs: Any) -> Any:
        if on_host.arguments(op, args, kwargs).get("dropout_p"):
            message = "Not comparable: attention draws its own dropout on the device."
            raise Fault("unsupported", message)
        return on_host.form(op)(*args, **kwargs)

    return attend


def restrided(tensor: Any, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Any:
    """Give a result the strides of the device's library, which the following kernels count on."""
    if tuple(tensor.shape) != tuple(size):
        message = f"The CPU's operator gives shape {list(tensor.shape)}, and the device's {size}."
        raise Fault("unsupported", message)
    if all(n < 2 or a == b for n, a, b in zip(size, tensor.stride(), stride, strict=True)):
        return tensor
    return torch.empty_strided(size, stride, dtype=tensor.dtype).copy_(tensor)
