"""This module runs a cell as one rank, for the length of an inspection."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.sharding import alone, ddp, fsdp, placements
from kernelext.backends.torch.timeline import Timeline
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.support.errors import UsageError

_NEW_GROUP = (
    "This cell makes a process group, which would wait for the other ranks and can't be undone. "
    "Call `init_process_group`, `new_group` and `init_device_mesh` in an earlier cell."
)
_ENDS_GROUP = (
    "This cell ends a process group, which can't be undone. Call `destroy_process_group` in a "
    "later cell."
)
_OLD_FSDP = (
    "`{}` is a FullyShardedDataParallel, which can't be inspected. Shard the model with its "
    "successor, `torch.distributed.fsdp.fully_shard`."
)
_ON_APPLE = (
    "`{}` is spread over several ranks, which PyTorch can't do on Apple's GPUs. Name the card "
    "that it is meant for, as in `-t h100`."
)
_RANDOM = (
    "A random operator on a DTensor is shown as on a plain tensor. A real GPU may run it as a "
    "kernel of its own, to give each rank other numbers."
)
_TRANSFORMED = (
    "`{}` exchanges its gradients in hooks, which only `backward()` calls. Leave out --{}, and "
    "call `loss.backward()` in the cell."
)


def has_ranks() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def wrapped(reach: Reach) -> str | None:
    """Return the label of a model under FSDP or DDP that the cell reaches, if there is one."""
    kinds = [torch.nn.parallel.DistributedDataParallel]
    if module := sys.modules.get("torch.distributed.fsdp"):
        kinds += [module.FSDPModule, module.FullyShardedDataParallel]
    found = reach.objects.values() if has_ranks() else ()
    return next((label for label, value in found if issubclass(type(value), tuple(kinds))), None)


def sharded(reach: Reach) -> str | None:
    """Return the label of a DTensor, or of a model under FSDP or DDP, that the cell reaches."""
    tensors = reach.arrays["torch"].values() if has_ranks() else ()
    dtensors = (label for label, tensor in tensors if placements.is_dtensor(type(tensor)))
    return wrapped(reach) or next(dtensors, None)


def may_lead_to_hooks(reach: Reach) -> bool:
    """Say whether a backward pass could get to FSDP or DDP through an earlier cell's result."""
    return has_ranks() and not all(tensor.is_leaf for tensor in reach.values("torch"))


@contextlib.contextmanager
def as_one_rank(
    reach: Reach,
    request: Request,
    mode: Any,
    timeline: Timeline,
    note: Callable[..., None],
    is_cut_short: Callable[[], bool],
) -> Iterator[None]:
    """Use this inside a snapshot, with the cell's dispatch mode on. `note` makes a finding."""
    with contextlib.ExitStack() as stack:
        if torch.distributed.is_available():
            # Every function that makes or ends a group calls one of these first.
            refused = {"_process_group_name": _NEW_GROUP, "ProcessGroup._has_hooks": _ENDS_GROUP}
            stack.enter_context(
                hooks.GROUPS.replacing({k: _refusing(v) for k, v in refused.items()})
            )
        if has_ranks():
            _require_supported(reach, request, mode.device)
            stack.enter_context(alone.throughout())
            # Every mesh says that it is on the target. Its own state, and so its hash, stays.
            on_target = {"DeviceMesh.device_type": property(lambda _: mode.device.type)}
            tracker = _Tracker(note, mode.device.type == "cuda")
            stack.enter_context(hooks.MESHES.replacing(on_target | {"_rng_tracker": tracker}))
            stack.enter_context(_apart_from_caches())
            if not request.eager:
                stack.enter_context(
                    hooks.PLACING.wrapping({"ConvertFrameAssert.__call__": _traced})
                )
            timeline.shards.ranks = torch.distributed.get_world_size()
            timeline.hold_shards(reach)
            stack.enter_context(fsdp.running(reach, mode.device, timeline.ledger, timeline.labels))
            at_no_line = functools.partial(note, frames=[])
            stack.enter_context(ddp.running(reach, mode, timeline.ledger, at_no_line, is_cut_short))
        yield


@contextlib.contextmanager
def _apart_from_caches() -> Iterator[None]:
    """What DTensor remembers about an operator can hold a tensor, such as an embedding's mask.

    Real tensors, stand-ins and Dynamo's fake tensors must not meet there.
    """
    hooks._clear_sharding_prop_cache()
    try:
        yield
    finally:
        hooks._clear_sharding_prop_cache()


def _traced(trace: Any, *args: Any, **kwargs: Any) -> Any:
    with _apart_from_caches():
        return trace(*args, **kwargs)


def _refusing(message: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise UsageError(message)

    return refuse


def _require_supported(reach: Reach, request: Request, device: Any) -> None:
    if device.type == "mps" and (label := sharded(reach)):
        raise UsageError(_ON_APPLE.format(label))
    for old in reach.instances(hooks.FullyShardedDataParallel):
        raise UsageError(_OLD_FSDP.format(reach.objects[id(old)].label))
    if request.transforms and (label := wrapped(reach)):
        raise UsageError(_TRANSFORMED.format(label, request.transforms[0].kind))


@dataclass
class _Tracker:
    """This replaces what sets each rank's random state, which needs the driver and other ranks."""

    note: Callable[[str, str], None]
    would_matter: bool  # on a GPU, until that has been noted

    @property
    def distribute_region_enabled(self) -> bool:
        if self.would_matter and torch.compiler.is_compiling():
            self.would_matter = False
            self.note("approximate", _RANDOM)
        return False

    def _distribute_region(self, *args: Any, **kwargs: Any) -> Any:  # older releases don't ask
        return contextlib.nullcontext()
