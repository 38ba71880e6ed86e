"""This module applies a cell's autocast to the target, whichever device the cell names."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.runtime import GPUS

# Other parts of PyTorch, such as checkpointing, set each device's autocast in turn.
_ON_ITS_OWN_ACCOUNT = re.compile(r"torch\.(?!(cuda\.|cpu\.)?amp|_dynamo\.variables)")


@contextlib.contextmanager
def applied_to(kind: str, on_float16: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`on_float16` is called whenever the cell makes a context for float16."""
    is_cpus = kind != "cpu" and torch.is_autocast_enabled("cpu")
    ambient = torch.autocast if is_cpus else lambda *_: contextlib.nullcontext()

    def initialize(
        original: Any,
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        nonlocal is_cpus
        if not _ON_ITS_OWN_ACCOUNT.match(sys._getframe(2).f_globals.get("__name__", "")):
            # The tensors that were on the CPU are on the target now, and their autocast follows.
            is_cpus |= device_type == "cpu" and bool(enabled)
            if device_type in GPUS or (device_type == "cpu" and is_cpus):
                dtype, device_type = dtype or torch.get_autocast_dtype(device_type), kind
            if enabled and dtype == torch.float16:
                on_float16()
        original(self, device_type, dtype, enabled, cache_enabled)

    original = torch.autocast.__init__
    # Dynamo reads the signature, to fill in the defaults.
    wrapper = functools.wraps(original)(lambda *args, **kw: initialize(original, *args, **kw))
    with (
        hooks.AUTOCAST.replacing({"autocast.__init__": wrapper}),
        ambient(kind, torch.get_autocast_dtype("cpu")),
    ):
        yield
