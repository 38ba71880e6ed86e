"""This module lets `fully_shard`'s own hooks run on stand-ins, and notes what they free."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.ledger import Ledger
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.sharding.streams import Streams
from kernelext.cell.reach import Reach

_ON_HOST = "the copies and the optimizer's work that FSDP offloads to the host"
_HANDLES = ("handle_for_state", "handle_for_group", "handle_for_collectives", "handle_for_init")


def parameters(reach: Reach) -> list[Any]:
    """Return FSDP's own object for each parameter that the cell reaches."""
    is_used = "torch.distributed.fsdp" in sys.modules
    return reach.instances(hooks.FSDPParam) if is_used else []


def offloaded(reach: Reach) -> set[int]:
    """Return the ids of the shards that FSDP keeps on the host, with all that belongs to them."""
    kept = [each for each in parameters(reach) if each.offload_to_cpu]
    shards = [each.sharded_param for each in kept]
    optimizers = reach.instances(torch.optim.Optimizer)
    state = [each.state.get(shard, {}) for each in optimizers for shard in shards]
    tensors = [*shards, *(shard.grad for shard in shards), *hooks.tree_leaves(state)]
    return {*map(id, tensors), *(id(each._sharded_param_data) for each in kept)}


@contextlib.contextmanager
def running(reach: Reach, device: Any, ledger: Ledger, labels: dict[int, str]) -> Iterator[None]:
    """Use this inside a snapshot, which puts FSDP's objects back."""
    streams = Streams(ledger.order)
    for owner in reach.instances(hooks.FSDPState):
        owner._device_handle = streams
    for owner in reach.instances(hooks.FSDPParamGroup | hooks.FSDPCommContext):
        owner.device_handle = streams
    for each in parameters(reach):
        if label := labels.get(id(each.sharded_param)):
            labels[id(each._sharded_param_data)] = label  # the same memory, as a flat array
        ledger.time_gaps |= {_ON_HOST: None} if each.offload_to_cpu else {}
        if any(map(stand_ins.is_freed, each.all_gather_outputs)):  # by an earlier, real step
            each.all_gather_outputs = []  # FSDP then makes both anew, as in its first step
            del each._unsharded_param

    def resize(original: Any, tensor: Any, is_allocated: bool) -> None:
        if not stand_ins.contents(tensor):  # a stand-in has no memory to resize
            original(tensor)
        ledger.resized(tensor, is_allocated)

    def name(original: Any, parameter: Any) -> None:
        original(parameter)
        if label := labels.get(id(parameter.sharded_param)):
            labels[id(parameter._unsharded_param)] = label
            ledger.name(parameter._unsharded_param, label)

    wrappers = {
        "alloc_storage": lambda original, tensor: resize(original, tensor, True),
        "free_storage": lambda original, tensor: resize(original, tensor, False),
        "FSDPParam.to_unsharded": name,
        "UntypedStorage.data_ptr": _address,
        **dict.fromkeys(_HANDLES, lambda *_: streams),
    }
    states = dict(hooks._module_state_mapping)  # a `fully_shard` in the cell adds to this
    try:
        with hooks.FSDP.wrapping(wrappers):
            for context in reach.instances(hooks.FSDPCommContext):
                if hasattr(context, "all_gather_stream"):
                    context.lazy_init(device)
            yield
    finally:
        for module in hooks._module_state_mapping.keys() - states.keys():
            del hooks._module_state_mapping[module]


def _address(original: Any, storage: Any) -> int:
    """FSDP compares two addresses, to learn whether a parameter has been replaced."""
    caller = sys._getframe(2).f_code.co_name
    return int(storage._cdata if caller == "reset_sharded_param" else original(storage))
