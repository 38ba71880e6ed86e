"""This module makes PyTorch behave as on a target, in the notebook or in the helper process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch.on_target import autocast, card, inductor, operators, runtime
from kernelext.targets.table import Target


def device(target: Target) -> Any:
    return torch.device(target.device_type, 0 if target.card else None)


@contextlib.contextmanager
def as_target(
    target: Target,
    asked: card.Asked = lambda scope: None,
    refused: operators.Refused = lambda message: None,
) -> Iterator[None]:
    """Let tensors claim to be on the target, and answer questions about devices as it would."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.lent(target.device_type))
        if not (target.card and target.attached and runtime.is_attached(target.device_type)):
            stack.enter_context(card.answering(target, asked))
            if target.card:
                stack.enter_context(operators.of(target, refused))
        yield


@contextlib.contextmanager
def compiling_for(
    target: Target, has_device: bool = False, refused: operators.Refused = lambda message: None
) -> Iterator[None]:
    """In the helper process, let a compiler work on fake tensors of the target."""
    with contextlib.ExitStack() as stack:
        if target.card and not has_device:
            stack.enter_context(as_target(target, refused=refused))
            stack.enter_context(inductor.without_running(target, device(target)))
        stack.enter_context(autocast.applied_to(target.device_type))
        yield
